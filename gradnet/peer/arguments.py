"""Checks on what callers pass, made before anything is sent."""

import math
import os
import secrets
import socket
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, SupportsFloat

from gradnet.config import PeerConfig
from gradnet.errors import ConfigError, GradientError
from gradnet.protocol.messages import MAX_SCALARS
from gradnet.settings import ENV_PREFIX
from gradnet.tensors.packing import Packed
from gradnet.tensors.tree import Tree

FromStep = int | Literal["latest"] | None


class Handover(NamedTuple):
    """The arguments of `aggregate`, checked."""

    gradient: Packed
    skeleton: Tree
    weight: float
    scalars: dict[str, float]
    timeout: float | None


def peer_config(url: str | None, **given: Any) -> PeerConfig:
    """The settings for `connect`: its arguments, else the environment, else the defaults."""
    values = {
        key: value for key, value in {"coordinator": url, **given}.items() if value is not None
    }
    origins = {"coordinator": "url"}
    for key in ("coordinator", "name", "token"):
        variable = ENV_PREFIX + key.upper()
        if key not in values and os.environ.get(variable):
            values[key], origins[key] = os.environ[variable], variable
    return PeerConfig._from_sources(values, origins)


def made_up_name() -> str:
    return f"{socket.gethostname().split('.')[0][:40]}-{secrets.token_hex(3)}"


def check_from_step(value: Any) -> FromStep:
    if value is None or (isinstance(value, str) and value == "latest"):
        return None if value is None else "latest"
    if hasattr(value, "__index__") and not isinstance(value, bool) and 1 <= value < 2**62:
        return int(value)
    raise ConfigError(
        f"bad value {value!r} for from_step: expected the first step whose result this peer "
        "needs, counted from 1, or 'latest'"
    )


def check_handover(
    gradients: Tree,
    weight: SupportsFloat,
    scalars: Mapping[str, SupportsFloat] | None,
    timeout: float | None,
) -> Handover:
    amount = _number(weight)
    if amount is None or not 0 <= amount < math.inf:
        raise GradientError(f"weight must be a finite number, 0 or more, not {weight!r}")
    seconds = _number(timeout)
    if timeout is not None and (seconds is None or not seconds >= 0):
        raise ConfigError(f"timeout must be None or a number of seconds, not {timeout!r}")
    limit = None if seconds == math.inf else seconds
    return Handover(*Packed.from_tree(gradients), amount, _scalars(scalars), limit)


def _scalars(scalars: object) -> dict[str, float]:
    if scalars is None:
        return {}
    if not isinstance(scalars, Mapping) or len(scalars) > MAX_SCALARS:
        raise GradientError(f"scalars must be a dict of at most {MAX_SCALARS} numbers")
    checked = {}
    for name, value in scalars.items():
        if not (isinstance(name, str) and 0 < len(name) <= 128 and name.isprintable()):
            raise GradientError(f"a scalar's name must be 1 to 128 characters, not {name!r}")
        if (number := _number(value)) is None:
            raise GradientError(f"scalar {name!r} must be a number, not {value!r}")
        checked[str.__str__(name)] = number
    return checked


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
