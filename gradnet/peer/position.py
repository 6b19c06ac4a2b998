"""A peer's place in a run, in the form that callers keep in their checkpoints.

docs/storage.md describes the format. It is kept for good: change it only with a new `VERSION`
and a migration.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gradnet.errors import ConfigError
from gradnet.protocol.fields import Position
from gradnet.protocol.ranges import merged

VERSION = 1
_POSITIONS = TypeAdapter(Position)


def stored(run_id: str, position: Position) -> dict[str, Any]:
    """Plain data, which JSON and `torch.save` can both take."""
    step, digest, data = position
    return {
        "version": VERSION,
        "run_id": run_id,
        "step": step,
        "digest": digest,
        "data": data
        and {
            **data.data_set._asdict(),
            "todo": [list(lease) for lease in data.todo],
            "dropped": data.dropped,
        },
    }


def restored(value: object) -> Position:
    """Raises `ConfigError` unless `value` is what `stored` gave."""
    if not isinstance(value, Mapping) or "version" not in value:
        raise ConfigError("bad value for position: expected what peer.position gave")
    if value["version"] != VERSION:
        raise ConfigError(
            f"the position has format version {value['version']!r}, and this gradnet reads "
            f"version {VERSION}; upgrade gradnet"
        )
    try:
        if data := value["data"]:
            data = ((data["size"], data["seed"]), data["todo"], data["dropped"])
        position = _POSITIONS.validate_python((value["step"], value["digest"], data))
    except KeyError as error:
        raise ConfigError(f"the position is damaged: it lacks {error}") from None
    except (TypeError, ValidationError):
        raise ConfigError("the position is damaged: a value has the wrong type") from None
    if (data := position.data) and (
        merged(data.todo) != data.todo or data.todo[-1][1] > (data.epoch + 1) * data.data_set.size
    ):
        raise ConfigError("the position is damaged: its samples lie outside one epoch")
    return position
