"""What --help and docs/settings.md say of the settings."""

from gradnet.cli.describe import TOPICS, default_of, flag_of
from gradnet.cli.models import BY_COMMAND
from gradnet.cli.options import load
from gradnet.cli.parser import Parser
from tools.settings_page import PAGE, render


def test_the_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == render(), "run `make settings`"


def test_each_setting_has_one_topic_and_a_meaning():
    fields = [item for model in BY_COMMAND.values() for item in model.model_fields.items()]
    assert sorted(key for keys in TOPICS.values() for key in keys) == sorted(dict(fields))
    assert [key for key, field in fields if not (field.description or "").endswith(".")] == []


def test_the_defaults_that_are_shown_can_be_typed_back():
    model = BY_COMMAND["coordinator"]
    words = [
        f"{flag_of(key)}={default_of(field)}"
        for key, field in model.model_fields.items()
        if default_of(field) and field.annotation is not bool
    ]
    assert {"--catch-up-timeout=5m", "--retain-bytes=64MiB"} <= set(words)
    assert load(Parser(), model, words).config.model_dump() == model().model_dump()


def test_help_gives_topics_kinds_of_value_and_defaults(cli):
    text = " ".join(cli("coordinator", "--help").stdout.split())
    assert "Addresses: --listen HOST:PORT" in text
    assert "Port 0 picks a free one. Default: 127.0.0.1:7700." in text
    assert "GRADNET_TOKEN_FILE" in text
