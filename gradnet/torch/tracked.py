"""The objects given to `track`: their state reaches joiners, and schedulers follow the run."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gradnet.errors import ConfigError
from gradnet.peer.state import Stateful


class Tracked:
    def __init__(self, global_step: Callable[[], int]) -> None:
        self.schedulers: dict[str, LRScheduler] = {}
        self._global_step = global_step
        self._objects: dict[str, Stateful] = {}
        self._unclaimed: dict[str, Any] = {}  # States that came before their objects.

    def add(self, name: str, thing: Stateful) -> None:
        if not all(callable(getattr(thing, m, None)) for m in ("state_dict", "load_state_dict")):
            raise ConfigError(f"can't track {name}: it needs state_dict() and load_state_dict()")
        self._objects[name] = thing
        if name in self._unclaimed:
            thing.load_state_dict(self._unclaimed.pop(name))
        known = self.schedulers.pop(name, None) is thing
        if isinstance(thing, LRScheduler) and not isinstance(thing, ReduceLROnPlateau):
            self.schedulers[name] = thing
            if not known:
                _hold_back(thing, self._global_step)

    def follow(self) -> None:
        """Bring the schedulers up to `global_step`."""
        for scheduler in self.schedulers.values():
            setattr(scheduler.optimizer, "_opt_called", True)  # noqa: B010  # Else it warns.
            for _ in range(self._global_step() - scheduler.last_epoch):
                scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return self._unclaimed | {name: thing.state_dict() for name, thing in self._objects.items()}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        self._unclaimed = {name: s for name, s in states.items() if name not in self._objects}
        for name in states.keys() & self._objects.keys():
            self._objects[name].load_state_dict(states[name])


def _hold_back(scheduler: LRScheduler, global_step: Callable[[], int]) -> None:
    """Make `scheduler.step()` do nothing once it stands at `global_step`.

    By a subclass, as an attribute would end up in its `state_dict()`.
    """
    kind = type(scheduler)

    def step(self: LRScheduler, *arguments: Any, **keywords: Any) -> None:
        if self.last_epoch < global_step():
            kind.step(self, *arguments, **keywords)

    scheduler.__class__ = type(
        kind.__name__, (kind,), {"step": step, "__module__": kind.__module__}
    )
