"""Keeps a framework's learning-rate scheduler at the place that the run has reached."""

import copy
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from gradnet.torch.hyper import hyper_of, set_hyper
from gradnet.torch.schedules import advance, intercept_step, parts_of

Clock = Callable[[], int | None]
"""Where a scheduler should stand, or `None` if it is to be left as it is."""

_SCHEDULED = ("lr", "momentum", "betas")
_LENGTHS = ("T_max", "total_steps", "total_iters")


class Paced:
    """However often the framework steps `scheduler`, it moves only up to `clock()`."""

    def __init__(self, scheduler: LRScheduler, clock: Clock) -> None:
        self.scheduler = scheduler
        self.on_step: Callable[[], None] = lambda: None
        """Called when the script steps it."""
        self._clock = clock
        self._kind = type(scheduler)
        self._by_argument = False  # The script gives `step()` the position.
        intercept_step(scheduler, self._kind, self._step_by_script)

    def follow(self) -> None:
        if not self._by_argument and (goal := self._clock()) is not None:
            self._move_to(goal)

    def release(self) -> None:
        self.scheduler.__class__ = self._kind

    def state_dict(self) -> dict[str, Any]:
        """What a joining peer gets."""
        return self.scheduler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(copy.deepcopy(state))

    def checkpoint_loaded(self) -> None:
        """The framework loads the scheduler's state itself."""

    def _move_to(self, goal: int) -> None:
        last = getattr(self.scheduler, "total_steps", goal)  # `OneCycleLR` raises beyond it.
        advance(self.scheduler, min(goal, last), self._kind.step)

    def _step_by_script(self, *arguments: Any, **keywords: Any) -> None:
        self.on_step()
        self._by_argument = any(value is not None for value in (*arguments, *keywords.values()))
        if self._by_argument:
            self._kind.step(self.scheduler, *arguments, **keywords)
        self.follow()


class PacedByData(Paced):
    """A schedule whose length the script has computed from its loader's.

    Peers with unlike batch sizes then have schedules of unlike lengths. So another peer's state is
    of no use, whether it comes from a checkpoint or with the group's. Each peer winds its own on.
    """

    def __init__(self, scheduler: LRScheduler, clock: Clock) -> None:
        super().__init__(scheduler, clock)
        self._first = self._own = self._snapshot()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def checkpoint_loaded(self) -> None:
        self._own = self._first

    def _move_to(self, goal: int) -> None:
        state, settings = self._own
        self.scheduler.load_state_dict(copy.deepcopy(state))
        set_hyper(self.scheduler.optimizer, settings)
        super()._move_to(goal)
        self._own = self._snapshot()

    def _snapshot(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        groups = hyper_of(self.scheduler.optimizer)
        settings = [{key: group[key] for key in _SCHEDULED if key in group} for group in groups]
        return copy.deepcopy(self.scheduler.state_dict()), settings


def length_of(scheduler: Any) -> int | None:
    """The steps after which its schedule ends, if it tells."""
    if (milestones := getattr(scheduler, "_milestones", None)) and parts_of(scheduler):
        last = length_of(scheduler._schedulers[-1])
        return None if last is None else int(milestones[-1]) + last
    for rule in getattr(scheduler, "lr_lambdas", ())[:1]:  # As transformers makes them.
        return getattr(rule, "keywords", {}).get("num_training_steps")
    return next((getattr(scheduler, name) for name in _LENGTHS if hasattr(scheduler, name)), None)
