"""A tracked learning-rate scheduler, which is kept at the run's step."""

from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from gradnet.errors import ConfigError

_PATIENCE = 3  # Once may be a script that winds its scheduler forward after loading.

StepsOf = Callable[[object], int]
"""Given a scheduler's `optimizer`: how many of the run's steps that optimizer has behind it."""


class Schedule:
    """Moves `scheduler` with every step, and checks that the script means just that."""

    def __init__(self, name: str, scheduler: LRScheduler, steps_of: StepsOf) -> None:
        self.scheduler = scheduler
        self.by_argument = False
        """The script gives `step()` the position, so the scheduler moves only when it says so."""
        self.head_start = 0
        """How far it is ahead of the run, as after DDP's checkpoint. Negative if it began later."""
        self._name = name
        self._steps_of = steps_of
        # An earlier wrapper may have tracked it.
        self._kind: type[LRScheduler] = vars(type(scheduler)).get("_untracked", type(scheduler))
        self._call_began_at: int | None = None  # The step, if that call has yet to be counted.
        self._unstepped = 0  # The script's steps since it last stepped the scheduler itself.
        self._last_stride = 0  # The same count when it last did so. 0 if it never has.
        self._script_steps = 0  # Of the scheduler, since the last call of the optimizer's `step()`.
        self._stepped_twice = 0  # How often in a row that count was over 1.
        intercept_step(scheduler, self._kind, self._step_by_script)

    def begin_here(self) -> None:
        """It was made in mid-run, as for a second stage, so its own count goes on from now."""
        self.head_start = position_of(self.scheduler) - self._steps()

    def release(self) -> None:
        """Leave the scheduler to the script again."""
        self.scheduler.__class__ = self._kind

    def follow(self) -> None:
        """Bring the scheduler up to the run's step."""
        if not self.by_argument:
            advance(self.scheduler, self._steps() + self.head_start, self._kind.step)

    def count_call(self) -> None:
        """The script is calling the optimizer's `step()`."""
        self._count_last_call()
        self._call_began_at = self._steps()
        self._stepped_twice = self._stepped_twice + 1 if self._script_steps > 1 else 0
        self._script_steps = 0
        if self._stepped_twice >= _PATIENCE and not self.by_argument:
            raise ConfigError(
                f"the script calls {self._name}.step() more often than optimizer.step(), but a "
                "tracked scheduler moves once with each step. Write its schedule in steps"
            )
        if not self.by_argument:
            self.head_start = position_of(self.scheduler) - self._call_began_at
            if self._last_stride and self._unstepped >= 2:
                raise self._stride_error()

    def excuse(self) -> None:
        """The script has a reason to leave out one `scheduler.step()`."""
        self._unstepped -= 1

    def _steps(self) -> int:
        return self._steps_of(self.scheduler.optimizer)

    def _count_last_call(self) -> None:
        """Micro-batches and other optimizers' turns don't count. A call that caught up is one."""
        began_at, self._call_began_at = self._call_began_at, None
        self._unstepped += began_at is not None and began_at != self._steps()

    def _step_by_script(self, *arguments: Any, **keywords: Any) -> None:
        self._count_last_call()
        self._script_steps += 1
        # A single omission in a loop that otherwise steps it each time is no other schedule.
        if not self.by_argument and self._unstepped > (2 if self._last_stride == 1 else 1):
            raise self._stride_error()
        if self._unstepped > 0:
            self._last_stride = self._unstepped
        self._unstepped = 0
        self.by_argument |= any(value is not None for value in (*arguments, *keywords.values()))
        if self.by_argument:
            self._kind.step(self.scheduler, *arguments, **keywords)
        else:
            self.follow()

    def _stride_error(self) -> ConfigError:
        return ConfigError(
            f"the script made {self._unstepped} steps without calling {self._name}.step(), as if "
            "that schedule were in epochs. But a tracked scheduler moves with every step. Write "
            "its schedule in steps, or as a LambdaLR that reads optimizer.epoch, and step it "
            "after every optimizer.step() or never. To switch schedules, use SequentialLR"
        )


def intercept_step(
    scheduler: LRScheduler, kind: type[LRScheduler], call: Callable[..., None]
) -> None:
    """Make `scheduler.step` do `call`, until its `__class__` is set back to `kind`.

    This takes a subclass, as an attribute would end up in the scheduler's `state_dict()`.
    """

    def step(stepped: LRScheduler, *arguments: Any, **keywords: Any) -> None:
        if stepped is scheduler:
            call(*arguments, **keywords)
        else:  # A copy, which isn't tracked.
            kind.step(stepped, *arguments, **keywords)

    members = {"step": step, "_untracked": kind, "__module__": kind.__module__}
    scheduler.__class__ = type(kind.__name__, (kind,), members)


def advance(scheduler: LRScheduler, goal: int, step: Callable[[LRScheduler], None]) -> None:
    """Call `step` until the scheduler's position is `goal`."""
    setattr(scheduler.optimizer, "_opt_called", True)  # noqa: B010  # Else it warns.
    while (position := position_of(scheduler)) < goal:
        step(scheduler)
        if position_of(scheduler) <= position:
            raise ConfigError(
                f"{type(scheduler).__name__}.step() doesn't count in last_epoch, so it can't be "
                "kept at the run's step. Write the schedule as a LambdaLR, or set the rate by "
                "hand from optimizer.global_step"
            )


def position_of(scheduler: LRScheduler) -> int:
    """How often it has been stepped."""
    while not hasattr(scheduler, "last_epoch") and (parts := parts_of(scheduler)):
        scheduler = parts[0]  # A `ChainedScheduler` leaves the count to its parts.
    return getattr(scheduler, "last_epoch", 0)


def parts_of(scheduler: LRScheduler) -> list[LRScheduler]:
    """The schedulers inside a `SequentialLR` or `ChainedScheduler`, at any depth."""
    parts = vars(scheduler).get("_schedulers", ())
    return [inner for part in parts for inner in (part, *parts_of(part))]
