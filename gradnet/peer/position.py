"""A peer's place in a run, in the form that callers keep in their checkpoints.

docs/storage.md describes the format. It is kept for good: change it only with a new `VERSION`
and a migration.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gradnet.errors import ConfigError
from gradnet.formats import check_version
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
    check_version("the position", value["version"], VERSION, ConfigError)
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
