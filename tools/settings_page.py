"""Writes docs/settings.md from the settings models: `make settings`."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

import gradnet
from gradnet.cli import describe
from gradnet.cli.models import BY_COMMAND
from gradnet.peer.options import Options
from gradnet.settings.base import ENV_PREFIX
from gradnet.settings.models import PeerConfig
from gradnet.settings.values import OrNone

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"

_HEAD = """\
# Settings

<!-- `make settings` writes this page. Edit the models' docstrings, or tools/settings_page.py. -->

You can [give a setting](commands.md#giving-settings) as a flag, as a variable, or as a key in a
TOML file. A flag overrules a variable, and a variable overrules the file. The column "for" names
the commands that take the setting, and `connect` if it is also [a keyword](#keywords-of-connect) in
Python. [Values](#values) tells how to type each kind of value. Where no default is shown, the
setting is off, or its meaning says what happens.
"""
_INTRODUCTIONS = {
    "Launch": "See [`gradnet launch`](commands.md#gradnet-launch).",
    "Addresses": "[Slow networks](slow-networks.md) tells what a peer gains by listening.",
    "Data": "See [Data files](data.md).",
    "Training": "See [The built-in trainer](training.md). `gradnet.TrainerConfig` has {trainer}.",
    "Compiler": """The fields of `gradnet.DiffCompilerConfig`. See
        [Your own model](training.md#your-own-model). [Clipping](aggregation.md#clipping) tells
        `grad_clip` from the settings that sound alike.""",
    "Steps": """The fields of `gradnet.BackwardPassConfig`. See
        [Surviving failures](resilience.md), [Unequal machines](machines.md#unequal-machines),
        [Compression](slow-networks.md#compression) and [Aggregation](aggregation.md).""",
    "Journal and history": "See [Losing the coordinator](resilience.md#losing-the-coordinator).",
    "Tokens and TLS": """See [Security](security.md). On a peer, the settings that say whom to
        let in concern only the port that `listen` opens.""",
    "Log": "See [The log](monitoring.md#the-log).",
    "Ray": "See [Ray](deploy.md#ray).",
    "Limits": "[Limits](security.md#limits) tells what happens beyond each.",
}
_CONNECT = """\
## Keywords of `connect`

[`connect`](api.md#connect), `connect_async`, `DistributedOptimizer` and `DiLoCo` take the settings
marked `connect` as keywords, with `url` for `coordinator`. A keyword that is not given is taken
from its variable. They read no TOML file.
"""
_VALUES = """\
## Values

| value | how it is typed |
|---|---|
| `N`, `NUMBER` | A whole number; any finite number. |
| `DURATION` | Seconds, or a number with `ms`, `s`, `m` or `h`: `60`, `1.5s`, `2m`. |
| `SIZE` | Bytes, or a number with `kB`, `MB`, `GB`, `TB`, `KiB`, `MiB`, `GiB` or `TiB`. |
| `RATE` | Bits a second, or a number with `kbit`, `Mbit` or `Gbit`. |
| `HOST:PORT` | `127.0.0.1:7700`, or `[::1]:7700` for IPv6. |
| `URL` | An invitation, `http://` or `https://` with perhaps a path, or `HOST` for port 7700. |
| `N,...` | `128,64`. In a file also an array. |
| `NAME=NUMBER,...` | `a=2,b=1`. In a file also a table. |
| `FILE`, `DIR` | A relative path starts at the current directory, also in a file. `~` is home. |
| switch | `--insecure` or `--no-insecure`. In a variable or a file, `true` or `false`. |

Beyond loopback, TLS is used whatever the URL's scheme, unless `insecure` is set.
Choices and units may be in any letter case. Where a setting takes `none`, that turns off what the
default or a weaker source has turned on.
"""
_SIGNS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def render() -> str:
    sections = [_HEAD, *map(_section, describe.TOPICS), _CONNECT, _VALUES]
    return "\n".join(sections)


def _section(topic: str) -> str:
    introduction = _wrapped(_INTRODUCTIONS[topic].format(trainer=_trainer_fields()))
    lines = [f"## {topic}", "", introduction, ""]
    lines += ["| key, flag, variable | value | default | for | meaning |", "|---|---|---|---|---|"]
    for key in describe.TOPICS[topic]:
        lines += _rows(key)
    return "\n".join(lines) + "\n"


def _rows(key: str) -> list[str]:
    """One row for the setting, or several if its meaning or default differs between commands."""
    takers: dict[tuple[str, str, str], list[str]] = {}
    models = dict(BY_COMMAND)
    if key in _connect_keywords():
        models["`connect`"] = PeerConfig
    for taker, model in models.items():
        if field := model.model_fields.get(key):
            cells = _value(key, field), _default(field), _marked_up(describe.meaning_of(field))
            takers.setdefault(cells, []).append(taker)
    names = f"`{key}`<br>{_listed(describe.flags_of(key))}<br>`{ENV_PREFIX}{key.upper()}`"
    return [
        f"| {names} | {value} | {default} | {', '.join(commands)} | {meaning} |"
        for (value, default, meaning), commands in takers.items()
    ]


def _value(key: str, field: FieldInfo) -> str:
    if field.annotation is bool:
        return "switch"
    parts = list(describe.parts_of(field))
    bounds: dict[str, Any] = {}
    for part in parts:
        for name in _SIGNS:
            if (bound := getattr(part, name, None)) is not None:
                tighter = max if name.startswith("g") else min
                bounds[name] = tighter(bound, bounds.get(name, bound))
    text = _listed(describe.placeholder_of(key, field).split("|"))
    limits = [f"{_SIGNS[n]} {describe.in_units(bounds[n], field)}" for n in _SIGNS if n in bounds]
    if limits:
        text += " " + ", ".join(limits)
    return f"{text}, or `none`" if any(part is OrNone for part in parts) else text


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return f"`{default}`" if (default := describe.default_of(field)) else ""


def _marked_up(meaning: str) -> str:
    """Put flags, routes and names with an underscore in backticks."""
    code = re.sub(r"(?<![\w/-])(--[a-z][a-z-]*|/[a-z]+|\w+_[\w:]*\w|\w+\(\))", r"`\1`", meaning)
    return code.replace("|", r"\|")


def _trainer_fields() -> str:
    """The fields of `TrainerConfig`, with each default that differs from the commands'."""
    names = []
    for key, field in gradnet.TrainerConfig.model_fields.items():
        default = describe.default_of(field)
        same = default == describe.default_of(BY_COMMAND["peer"].model_fields[key])
        names.append(f"`{key}`" if same else f"`{key}` (there `{default}` by default)")
    return ", ".join(names)


def _connect_keywords() -> set[str]:
    named = {*inspect.signature(gradnet.connect).parameters, *Options.__annotations__}
    return named | {"coordinator"}  # As `url`.


def _wrapped(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 100, break_on_hyphens=False)


def _listed(words: list[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
