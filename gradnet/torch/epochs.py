"""Schedulers that the script steps after each pass over the loader, meaning once in an epoch.

A pass can end before its epoch, as when a framework reads ahead. The step that follows such a pass
is taken back, since the script will make it again when the epoch has ended.
"""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradnet.errors import ConfigError
from gradnet.torch.hyper import Hyper, hyper_of, set_hyper
from gradnet.torch.schedules import position_of


@dataclass
class _Before:
    """A scheduler as it stood at the first step of this pass."""

    position: int
    state: dict[str, Any]
    moved: bool = False
    """Between two steps of the pass, so it is no schedule in epochs."""


class EpochSchedules:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._before: dict[LRScheduler, _Before] = {}
        self._rates: Hyper = []  # At the last step.
        self._ended_in: int | None = None  # The epoch in which the last pass ran out.

    def count_call(self, schedulers: Collection[LRScheduler]) -> None:
        """The script is calling `step()`. It steps `schedulers` itself."""
        for scheduler in schedulers:
            if before := self._before.get(scheduler):
                before.moved |= position_of(scheduler) != before.position
            else:
                state = copy.deepcopy(scheduler.state_dict())
                self._before[scheduler] = _Before(position_of(scheduler), state)
        if schedulers:
            self._rates = [{"lr": each["lr"]} for each in hyper_of(self._optimizer)]

    def forget(self) -> None:
        """The schedulers were loaded."""
        self._before = {}

    def end_pass(self, epoch: int) -> None:
        self._ended_in = epoch

    def begin_pass(self, epoch: int, per_step: Collection[LRScheduler]) -> None:
        """`per_step` are the schedulers that are known to move with every step."""
        before, early = self._before, self._ended_in == epoch
        self._before, self._ended_in = {}, None
        too_soon = [
            scheduler
            for scheduler, was in before.items()
            if early and not was.moved and scheduler not in per_step
            if position_of(scheduler) != was.position
        ]
        if too_soon and per_step:  # Both have changed the rate, so it can't be set back.
            raise ConfigError(
                f"the script stepped a {type(too_soon[0]).__name__} after a pass over the loader "
                "that ended before its epoch. Step it only when optimizer.epoch has moved"
            )
        for scheduler in too_soon:
            scheduler.load_state_dict(before[scheduler].state)
            set_hyper(self._optimizer, self._rates)
