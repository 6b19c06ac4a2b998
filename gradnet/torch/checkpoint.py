"""The "gradnet" entry in an optimizer's `state_dict()`.

docs/storage.md describes the format. Change it only with a new `VERSION` and a migration.
"""

from collections.abc import Mapping
from typing import Any

from gradnet.errors import ConfigError, StateError, check_version
from gradnet.peer.position import restored

VERSION = 1


def check_entry(entry: object, own: Mapping[str, Any]) -> None:
    """Raise `StateError` unless `entry` has the common keys, and those of this wrapper's `own`."""
    if not isinstance(entry, Mapping) or "version" not in entry:
        raise StateError('the checkpoint\'s "gradnet" entry is not what state_dict() gave')
    check_version("the checkpoint", entry["version"], VERSION, StateError)
    _check_counting(entry.get("local_steps"), own.get("local_steps"))
    for key, sample in {"position": {}, "tracked": {}, **own}.items():
        if not isinstance(entry.get(key), Mapping if isinstance(sample, Mapping) else int | float):
            raise StateError(f"the checkpoint is damaged: it lacks {key!r}")
    try:
        restored(entry["position"])
    except ConfigError as error:
        raise StateError(f"can't resume from the checkpoint: {error}") from None


def _check_counting(saved: int | None, ours: int | None) -> None:
    """`global_step` is the run's step times `local_steps`, so another factor would move it."""
    if saved != ours:
        there, here = (
            f"DiLoCo with local_steps={steps}" if steps else "DistributedOptimizer"
            for steps in (saved, ours)
        )
        raise StateError(
            f"the checkpoint is from {there}, which counts steps otherwise than {here}. Resume "
            'with the same, or delete its "gradnet" entry to begin a new run from it at step 0'
        )
