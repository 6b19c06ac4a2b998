"""A command's settings: flags over `GRADNET_*` variables over a TOML file over defaults."""

import argparse
from typing import Any, Generic, NamedTuple, TypeVar, get_origin

from gradnet.cli.describe import TOPICS, default_of, flag_of, flags_of, meaning_of, placeholder_of
from gradnet.cli.parser import Parser
from gradnet.errors import ConfigError
from gradnet.settings import reader
from gradnet.settings.base import Settings

S = TypeVar("S", bound=Settings)
_KEYS = [key for keys in TOPICS.values() for key in keys]
_SOURCES = (
    "Each setting is also a variable and a key of the --config file: --token-file is "
    "GRADNET_TOKEN_FILE and token_file. A flag overrules a variable, and a variable the file."
)


class Loaded(NamedTuple, Generic[S]):
    config: S
    origins: dict[str, str]
    """For each setting that was given, where, in the user's words."""
    arguments: argparse.Namespace


def load(parser: Parser, model: type[S], arguments: list[str], url: bool = False) -> Loaded[S]:
    """Give `parser` a flag for each field of `model`, and gather them. `url` adds a positional."""
    if url:
        about = "The coordinator's invitation, or its URL."
        parser.add_argument("url", nargs="?", metavar="URL", help=about)
    parser.add_argument("--config", metavar="FILE", help="A TOML file with any of the settings.")
    parser.usage = parser.usage or f"%(prog)s{' [URL]' * url} [SETTINGS]"
    parser.epilog = _SOURCES
    _add_flags(parser, model)
    for flag in (word.partition("=")[0] for word in arguments if word.startswith("--")):
        _refuse_other_commands(flag[2:].replace("-", "_"), flag, model)
    parsed = parser.parse(arguments)

    file = reader.from_file(parsed.config)
    for key, (_, origin) in file.items():
        _refuse_other_commands(key, origin, model)
    reader.refuse_misspelt_variables(["config", *_KEYS])
    values = {key: getattr(parsed, key) for key in model.model_fields}
    flags = {key: (value, flag_of(key)) for key, value in values.items() if value is not None}
    if url and parsed.url is not None:
        if "coordinator" in flags:
            parser.error("give URL or --coordinator, not both")
        flags["coordinator"] = (parsed.url, "URL")
    found = reader.merged(file, reader.from_variables(model.model_fields), flags)
    for key, field in model.model_fields.items():
        if field.is_required() and key not in found:
            parser.error(f"{' or '.join(flags_of(key))} is required")
    origins = {key: origin for key, (_, origin) in found.items()}
    return Loaded(reader.validated(model, found), origins, parsed)


def _add_flags(parser: Parser, model: type[Settings]) -> None:
    for topic, keys in TOPICS.items():
        group = parser.add_argument_group(topic)  # --help leaves out a group that stays empty.
        for key in keys:
            if not (field := model.model_fields.get(key)):
                continue
            text = meaning_of(field)
            if default := default_of(field):
                text += f" Default: {default}."
            how: dict[str, Any] = {"metavar": placeholder_of(key, field)}
            if field.annotation is bool:
                how = {"action": argparse.BooleanOptionalAction}
            elif get_origin(field.annotation) is list:
                how["action"] = "append"
            group.add_argument(*flags_of(key), dest=key, help=text.replace("%", "%%"), **how)


def _refuse_other_commands(key: str, origin: str, model: type[Settings]) -> None:
    """Say which commands have a setting, where this one would take it for a misspelling."""
    if key in _KEYS and key not in model.model_fields:
        from gradnet.cli.models import BY_COMMAND  # Only now: it imports the trainer's settings.

        *others, last = (name for name, other in BY_COMMAND.items() if key in other.model_fields)
        owners = f"{', '.join(others)} and {last}" if others else last
        raise ConfigError(f"{origin} is a setting of gradnet {owners}")
