"""A command's settings: flags over `GRADNET_*` variables over a TOML file over defaults."""

import argparse
import codecs
import os
import re
import tomllib
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, get_origin

from pydantic.fields import FieldInfo

from gradnet.cli.models import BY_COMMAND
from gradnet.cli.parser import Parser
from gradnet.errors import ConfigError
from gradnet.settings import ENV_PREFIX, Settings
from gradnet.spelling import nearest
from gradnet.values import Address

S = TypeVar("S", bound=Settings)
_SHORT = {"workers": ["-n"]}
_TWINS = {key: f"{key}_file" for key in ("token", "monitor_token")}  # Each overrules the other.
_TWINS |= {file: key for key, file in _TWINS.items()}
_TABLES = ("peer_weights", "class_weights", "resources_per_worker")
_TYPO_LIKENESS = 0.8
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
        parser.add_argument("url", nargs="?", metavar="URL", help="The same as --coordinator.")
    parser.add_argument("--config", metavar="FILE", help="A TOML file with any of these settings.")
    for key, field in model.model_fields.items():
        _add_flag(parser, key, field)
    parsed = parser.parse(arguments)

    found: dict[str, tuple[Any, str]] = {}
    if path := parsed.config or os.environ.get(f"{ENV_PREFIX}CONFIG"):
        found |= _from_file(Path(path), model)
    flags = {key: (getattr(parsed, key), flag_of(key)) for key in model.model_fields}
    for source in (_from_environment(model), {k: v for k, v in flags.items() if v[0] is not None}):
        for key in source.keys() & _TWINS.keys():
            found.pop(_TWINS[key], None)
        found |= source
    if url and parsed.url is not None:
        found["coordinator"] = (parsed.url, "URL")
    values = {key: value for key, (value, _) in found.items()}
    origins = {key: origin for key, (_, origin) in found.items()}
    for key, field in model.model_fields.items():
        if field.is_required() and key not in values:
            parser.error(f"{' or '.join([*_SHORT.get(key, []), flag_of(key)])} is required")
    return Loaded(model._from_sources(values, origins), origins, parsed)


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def as_text(value: object) -> str:
    """A setting's value as it would be typed."""
    if isinstance(value, dict):
        return ",".join(f"{name}={item}" for name, item in value.items())
    if isinstance(value, tuple) and not isinstance(value, Address):
        return ",".join(map(str, value)) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _add_flag(parser: Parser, key: str, field: FieldInfo) -> None:
    text = " ".join((field.description or "").split())
    if (
        not field.is_required()
        and field.default_factory is None
        and field.default not in (None, ())
    ):
        text += f" Default: {as_text(field.default)}."
    how: dict[str, Any] = {"metavar": key.rpartition("_")[2].upper()}
    if field.annotation is bool:
        how = {"action": argparse.BooleanOptionalAction}
    elif get_origin(field.annotation) is list:
        how["action"] = "append"
    parser.add_argument(*_SHORT.get(key, []), flag_of(key), help=text.replace("%", "%%"), **how)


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
        owners = [command for command, other in BY_COMMAND.items() if key in other.model_fields]
        if owners and key not in model.model_fields:
            raise ConfigError(f"{typed} in {path} is a setting of gradnet {' and '.join(owners)}")
        found[key] = (value, f"{typed} in {path}")
    return found


def _decoded(content: bytes) -> str:
    """Windows PowerShell saves text as UTF-16."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return re.sub(r"\r\n?", "\n", content.decode("utf-16" if wide else "utf-8-sig"))


def _from_environment(model: type[Settings]) -> dict[str, tuple[Any, str]]:
    """Other commands' variables pass, as do those that resemble no setting."""
    keys = ["config", *(key for other in BY_COMMAND.values() for key in other.model_fields)]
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
