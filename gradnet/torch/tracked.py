"""The objects given to `track`: their state reaches joiners, and schedulers follow the run."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gradnet.errors import ConfigError
from gradnet.peer.caller_state import Stateful
from gradnet.tensors.state import flatten_state
from gradnet.torch.hyper import Hyper, hyper_of, set_hyper

log = logging.getLogger("gradnet.torch")

_MAX_UNSTEPPED = 32  # Loops skip a scheduler's step after an overflow, but not this many in a row.


class Tracked:
    def __init__(self, optimizer: Optimizer, steps_of: Callable[[object], int]) -> None:
        """`steps_of(scheduler.optimizer)` is the step at which that scheduler should stand."""
        self._schedulers: dict[str, LRScheduler] = {}
        self._optimizer = optimizer
        self._steps_of = steps_of
        self._objects: dict[str, Stateful] = {}
        self._unclaimed: dict[str, Any] = {}  # States that came before their objects.
        self._hyper: Hyper = []  # The optimizer's settings when those states came.
        self._unstepped = 0  # The caller's steps since it last stepped a scheduler itself.
        self._counted = 0  # The `global_step` at the caller's last step.
        self._warned = False

    def add(self, name: str, thing: Stateful) -> None:
        if not all(callable(getattr(thing, m, None)) for m in ("state_dict", "load_state_dict")):
            raise ConfigError(f"can't track {name}: it needs state_dict() and load_state_dict()")
        flatten_state({name: thing.state_dict()})  # Fail now, and not when a joiner asks for it.
        self._objects[name] = thing
        if name in self._unclaimed:
            thing.load_state_dict(self._unclaimed.pop(name))
            if isinstance(thing, LRScheduler):  # Its constructor has changed the learning rate.
                set_hyper(self._optimizer, self._hyper)
        known = self._schedulers.pop(name, None) is thing
        if isinstance(thing, LRScheduler) and not isinstance(thing, ReduceLROnPlateau):
            self._schedulers[name] = thing
            if not known:
                self._unstepped = 0  # Until now the caller had no reason to step it.
                _hold_back(thing, lambda: self._steps_of(thing.optimizer), self._note_stepped)

    def follow(self) -> None:
        """Bring the schedulers up to `global_step`."""
        for scheduler in self._schedulers.values():
            setattr(scheduler.optimizer, "_opt_called", True)  # noqa: B010  # Else it warns.
            for _ in range(self._steps_of(scheduler.optimizer) - _steps_of(scheduler)):
                scheduler.step()

    def count_call(self) -> None:
        """The caller is making a step. Micro-batches and missed steps don't add to the count."""
        before, self._counted = self._counted, self._steps_of(self._optimizer)
        self._unstepped += self._counted != before

    def state_dict(self) -> dict[str, Any]:
        return self._unclaimed | {name: thing.state_dict() for name, thing in self._objects.items()}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        self._unclaimed = {name: s for name, s in states.items() if name not in self._objects}
        self._hyper = hyper_of(self._optimizer)
        for name in states.keys() & self._objects.keys():
            self._objects[name].load_state_dict(states[name])

    def _note_stepped(self) -> None:
        unstepped, self._unstepped = self._unstepped, 0
        if unstepped >= _MAX_UNSTEPPED and not self._warned:
            self._warned = True
            log.warning(
                "scheduler.step() came after %d steps, as if its schedule were in epochs. But a "
                "tracked scheduler moves with every step: write its schedule in steps, or as a "
                "LambdaLR that reads optimizer.epoch",
                unstepped,
            )


def _steps_of(scheduler: LRScheduler) -> int:
    while not hasattr(scheduler, "last_epoch"):  # A `ChainedScheduler` leaves that to its parts.
        scheduler = vars(scheduler)["_schedulers"][0]
    return scheduler.last_epoch


def _hold_back(
    scheduler: LRScheduler, global_step: Callable[[], int], instead: Callable[[], None]
) -> None:
    """Make `scheduler.step()` call `instead` if the scheduler already stands at `global_step`.

    This takes a subclass, as an attribute would end up in the scheduler's `state_dict()`.
    """
    kind = type(scheduler)

    def step(self: LRScheduler, *arguments: Any, **keywords: Any) -> None:
        if _steps_of(self) < global_step():
            kind.step(self, *arguments, **keywords)
        else:
            instead()

    scheduler.__class__ = type(
        kind.__name__, (kind,), {"step": step, "__module__": kind.__module__}
    )
