"""Learning-rate schedulers that the script steps itself, and never gave to `track`."""

import copy
import gc
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gradnet.errors import StateError
from gradnet.tensors.state import flatten_state
from gradnet.torch.hyper import Hyper, hyper_of, set_hyper
from gradnet.torch.schedules import StepsOf, advance, parts_of, position_of


@dataclass
class _Found:
    scheduler: LRScheduler
    in_step_at: int | None = None
    """Its position at the script's last call, if that was also the run's step."""
    received: tuple[dict[str, Any], Hyper] | None = None
    """The group's state and settings, if they came during that call."""


class UntrackedSchedulers:
    """Gives their state to joiners, and makes up for missed steps if they move with every step.

    Otherwise they are left to the script, and as in plain PyTorch they are in no checkpoint.
    """

    def __init__(self, optimizer: Optimizer, steps_of: StepsOf) -> None:
        self._optimizer = optimizer
        self._steps_of = steps_of
        self._found: dict[str, _Found] = {}
        self._searched = False

    def forget(self, tracked: LRScheduler) -> None:
        gone = (tracked, *parts_of(tracked))
        self._found = {name: f for name, f in self._found.items() if f.scheduler not in gone}

    def count_call(self, tracked: Collection[LRScheduler]) -> None:
        """The script is calling the optimizer's `step()`."""
        if not self._searched and any("initial_lr" in g for g in self._optimizer.param_groups):
            self._searched = True
            self._found = {name: _Found(s) for name, s in _search(self._optimizer, tracked).items()}
        for found in self._found.values():
            scheduler, steps = found.scheduler, self._steps_of(found.scheduler.optimizer)
            if found.in_step_at is not None and position_of(scheduler) == found.in_step_at + 1:
                if found.received and steps == found.in_step_at:  # The last call made no step.
                    scheduler.load_state_dict(found.received[0])
                    set_hyper(self._optimizer, found.received[1])
                advance(scheduler, steps, type(scheduler).step)
            found.in_step_at = steps if position_of(scheduler) == steps else None
            found.received = None

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {"state": found.scheduler.state_dict(), "in_step_at": found.in_step_at}
            for name, found in self._found.items()
            if _can_be_sent(found.scheduler)
        }

    def load_state_dict(self, entries: Mapping[str, Any]) -> None:
        for name in entries.keys() & self._found.keys():
            found, state = self._found[name], entries[name]["state"]
            found.scheduler.load_state_dict(copy.deepcopy(state))
            found.in_step_at = entries[name]["in_step_at"]
            found.received = copy.deepcopy(state), hyper_of(self._optimizer)


def _search(optimizer: Optimizer, tracked: Collection[LRScheduler]) -> dict[str, LRScheduler]:
    """The optimizer's other schedulers, under names that are the same on every peer.

    An optimizer has no reference to its schedulers. It only shows by `initial_lr` that it may have
    one. So the garbage collector is asked for the instances of the scheduler classes.
    """
    covered = {id(group) for scheduler in tracked for group in scheduler.optimizer.param_groups}
    numbers = {id(group): n for n, group in enumerate(optimizer.param_groups)}
    if numbers.keys() <= covered:
        return {}
    kinds: list[type] = [LRScheduler]
    for kind in kinds:
        kinds += kind.__subclasses__()
    instances = [thing for thing in gc.get_referrers(*kinds) if type(thing) in kinds]
    parts = [part for scheduler in instances for part in parts_of(scheduler)]
    named = []
    for scheduler in instances:
        groups = getattr(vars(scheduler).get("optimizer"), "param_groups", None)
        ours = groups and id(groups[0]) in numbers and scheduler not in (*parts, *tracked)
        if groups and ours and not isinstance(scheduler, ReduceLROnPlateau):
            name = f"{type(scheduler).__name__} of group {numbers[id(groups[0])]}"
            named.append((name, scheduler))
    counts = Counter(name for name, _ in named)
    return {name: scheduler for name, scheduler in named if counts[name] == 1}


def _can_be_sent(scheduler: LRScheduler) -> bool:
    try:
        flatten_state(scheduler.state_dict())
    except StateError:
        return False
    return True
