"""By which count a prepared scheduler moves.

Under DDP, accelerate steps it once for each process, so it follows the samples that the group has
used. Scripts size it either by their loader's length, or by a number of steps that they multiply by
`num_processes`. Here that is 1, so the second kind must follow the run's steps.
"""

import logging
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from gradnet.errors import ConfigError
from gradnet.frameworks.loop import GroupLoop
from gradnet.frameworks.pacing import length_of
from gradnet.frameworks.progress import Estimate
from gradnet.frameworks.stand_in import own_optimizer

log = logging.getLogger("gradnet.torch")

_MAX_STRIDE = 3


class Schedule:
    """It stays as it is until the script steps it. Only that shows whether it counts epochs."""

    def __init__(
        self,
        scheduler: Any,
        loop: GroupLoop,
        estimate: Estimate | None,
        per_pass: Fraction | None,
        in_pass: Callable[[], bool],
    ) -> None:
        """`per_pass` is what `steps_per_pass` gave. `in_pass` tells whether a pass is open."""
        self.scheduler = scheduler
        self._loop, self._estimate, self._per_pass = loop, estimate, per_pass
        self._in_pass = in_pass
        self._in_epochs: bool | None = None
        self._stride = 0  # The optimizer's steps since the script last stepped the scheduler.
        self._paced = loop.pace(scheduler, self._clock, by_data=bool(per_pass))
        if self._paced:
            self._paced.on_step = self._stepped_by_script

    def count_step(self, optimizer: Any) -> None:
        if own_optimizer(self.scheduler.optimizer) is own_optimizer(optimizer):
            self._stride += 1

    def warn_if_unfinished(self) -> None:
        length = length_of(self.scheduler)
        if self._per_pass and length and (reached := self._clock()) and reached < 0.9 * length:
            log.warning(
                "training has ended at step %d of %d of its schedule. If the script stops by a "
                "count that it took from len(loader), stop by epochs instead: an epoch has more "
                "steps once a peer has left",
                *(reached, length),
            )

    def _stepped_by_script(self) -> None:
        stride, self._stride = self._stride, 0
        if self._in_epochs is None:
            self._in_epochs = not self._in_pass()
        if stride >= _MAX_STRIDE and not self._in_epochs:
            raise ConfigError(
                f"the script steps a prepared {type(self.scheduler).__name__} once in {stride} "
                "steps, but a peer moves it with every step or epoch. Leave it out of prepare()"
            )

    def _clock(self) -> int | None:
        progress = self._loop.progress
        if self._in_epochs is not False:
            return progress.epoch if self._in_epochs else None
        if self._estimate and self._per_pass:
            return math.floor(self._estimate.passes * self._per_pass)
        return progress.step // self._loop.turns


class ProcessCount(int):
    """`num_processes`, which is 1. It notes which numbers the script multiplies by it.

    A number of steps can be a multiple of the loader's length by chance, and only this tells.
    """

    def __init__(self, _: int) -> None:
        self.multiplied: set[object] = set()
        self.divided: set[object] = set()

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, int):
            self.multiplied.add(other)
        return other * 1

    __rmul__ = __mul__

    def __rtruediv__(self, other: Any) -> Any:
        if isinstance(other, int):
            self.divided.add(other)
        return other / 1

    def __rfloordiv__(self, other: Any) -> Any:
        self.__rtruediv__(other)
        return other // 1

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (1,)


def steps_per_pass(
    scheduler: Any, lengths: list[int], accumulation: int, processes: ProcessCount
) -> Fraction | None:
    """How far `scheduler` moves in a pass over the data, or `None` if it follows the run's steps.

    `lengths` are those that the script may have read off its loader, the likeliest first.
    """
    total = length_of(scheduler)
    from_loader = len(lengths) > 1 or lengths[-1] in processes.divided
    if total in processes.multiplied and not from_loader:
        return None
    for length in lengths:
        exact = Fraction(length, accumulation)
        for steps in (Fraction(math.ceil(exact)), exact, Fraction(math.floor(exact))):
            if total is None or (steps and abs(total - max(1, round(total / steps)) * steps) < 1):
                return steps
    return None
