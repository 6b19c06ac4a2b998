"""A command's settings: flags over `GRADNET_*` variables over a TOML file over defaults."""

import argparse
import codecs
import os
import re
import tomllib
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, get_origin

from gradnet.cli.describe import (
    TOPICS,
    by_topic,
    default_of,
    flag_of,
    flags_of,
    meaning_of,
    placeholder_of,
)
from gradnet.cli.parser import Parser
from gradnet.errors import ConfigError
from gradnet.errors.wording import nearest
from gradnet.settings.base import ENV_PREFIX, Settings

S = TypeVar("S", bound=Settings)
_KEYS = [key for keys in TOPICS.values() for key in keys]
_TWINS = {key: f"{key}_file" for key in ("token", "monitor_token")}  # Each overrules the other.
_TWINS |= {file: key for key, file in _TWINS.items()}
_TABLES = ("peer_weights", "class_weights", "resources_per_worker")
_TYPO_LIKENESS = 0.8
_SOURCES = (
    "Each setting is also a variable and a key of the --config file: --token-file is "
    "GRADNET_TOKEN_FILE and token_file. A flag overrules a variable, and a variable the file."
)
# Kubernetes describes a service called gradnet-coordinator in GRADNET_COORDINATOR_PORT and others.
_KUBERNETES_LINK = re.compile(r"_(PORT|SERVICE_HOST)(_|$)")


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
        _refuse_foreign(flag[2:].replace("-", "_"), flag, model)
    parsed = parser.parse(arguments)

    found: dict[str, tuple[Any, str]] = {}
    if path := parsed.config or os.environ.get(f"{ENV_PREFIX}CONFIG"):
        found |= _from_file(Path(os.path.expanduser(path)), model)
    flags = {key: (getattr(parsed, key), flag_of(key)) for key in model.model_fields}
    for source in (_from_environment(model), {k: v for k, v in flags.items() if v[0] is not None}):
        for key in source.keys() & _TWINS.keys():
            found.pop(_TWINS[key], None)
        found |= source
    if url and parsed.url is not None:
        if parsed.coordinator is not None:
            parser.error("give URL or --coordinator, not both")
        found["coordinator"] = (parsed.url, "URL")
    values = {key: value for key, (value, _) in found.items()}
    origins = {key: origin for key, (_, origin) in found.items()}
    for key, field in model.model_fields.items():
        if field.is_required() and key not in values:
            parser.error(f"{' or '.join(flags_of(key))} is required")
    return Loaded(model._from_sources(values, origins), origins, parsed)


def _add_flags(parser: Parser, model: type[Settings]) -> None:
    for topic, fields in by_topic(model).items():
        group = parser.add_argument_group(topic)
        for key, field in fields.items():
            text = meaning_of(field)
            if default := default_of(field):
                text += f" Default: {default}."
            how: dict[str, Any] = {"metavar": placeholder_of(key, field)}
            if field.annotation is bool:
                how = {"action": argparse.BooleanOptionalAction}
            elif get_origin(field.annotation) is list:
                how["action"] = "append"
            group.add_argument(*flags_of(key), dest=key, help=text.replace("%", "%%"), **how)


def _from_file(path: Path, model: type[Settings]) -> dict[str, tuple[Any, str]]:
    try:
        table = tomllib.loads(_decoded(path.read_bytes()))
    except OSError as error:
        raise ConfigError(f"can't read {path}: {str(error.strerror).lower()}") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    found: dict[str, tuple[Any, str]] = {}
    for typed, value in table.items():
        key = typed.lower().replace("-", "_")
        if isinstance(value, dict) and key not in _TABLES:
            raise ConfigError(f"{path} has a table [{typed}]; settings go at the top level")
        if key in found:
            raise ConfigError(f"{path} sets {key} twice")
        _refuse_foreign(key, f"{typed} in {path}", model)
        found[key] = (value, f"{typed} in {path}")
    return found


def _refuse_foreign(key: str, origin: str, model: type[Settings]) -> None:
    """A setting of another command is no misspelling."""
    if key in _KEYS and key not in model.model_fields:
        from gradnet.cli.models import BY_COMMAND  # Only now: it imports the trainer's settings.

        *others, last = (name for name, other in BY_COMMAND.items() if key in other.model_fields)
        owners = f"{', '.join(others)} and {last}" if others else last
        raise ConfigError(f"{origin} is a setting of gradnet {owners}")


def _decoded(content: bytes) -> str:
    """Windows PowerShell saves text as UTF-16."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return re.sub(r"\r\n?", "\n", content.decode("utf-16" if wide else "utf-8-sig"))


def _from_environment(model: type[Settings]) -> dict[str, tuple[Any, str]]:
    """Other commands' variables pass, as do those that resemble no setting."""
    keys = ["config", *model.model_fields, *_KEYS]
    variables = {ENV_PREFIX + key.upper(): key for key in keys}
    found: dict[str, tuple[Any, str]] = {}
    for variable, value in os.environ.items():
        if _KUBERNETES_LINK.search(variable):
            continue
        if key := variables.get(variable):
            if value and key in model.model_fields:
                found[key] = (value, variable)
        elif variable.startswith(ENV_PREFIX) and (
            meant := nearest(variable.removeprefix(ENV_PREFIX), keys, _TYPO_LIKENESS)
        ):
            raise ConfigError(
                f"unknown setting {variable}; did you mean {ENV_PREFIX}{meant.upper()}?"
            )
    return found
