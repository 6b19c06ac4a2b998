"""By which count a prepared scheduler moves.

Under DDP, accelerate steps it once for each process, so it follows the samples that the group has
used. Scripts size it either by their loader's length, or by a number of steps that they multiply by
`num_processes`. Here that is 1, so the second kind must follow the run's steps.
"""

import math
from fractions import Fraction
from typing import Any

from gradnet.torch.schedules import parts_of

_LENGTHS = ("T_max", "total_steps", "total_iters")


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
    total = _length_of(scheduler)
    from_loader = len(lengths) > 1 or lengths[-1] in processes.divided
    if total in processes.multiplied and not from_loader:
        return None
    for length in lengths:
        exact = Fraction(length, accumulation)
        for steps in (Fraction(math.ceil(exact)), exact, Fraction(math.floor(exact))):
            if total is None or (steps and abs(total - max(1, round(total / steps)) * steps) < 1):
                return steps
    return None


def _length_of(scheduler: Any) -> int | None:
    if (milestones := getattr(scheduler, "_milestones", None)) and parts_of(scheduler):
        last = _length_of(scheduler._schedulers[-1])
        return None if last is None else int(milestones[-1]) + last
    for rule in getattr(scheduler, "lr_lambdas", ())[:1]:  # As transformers makes them.
        return getattr(rule, "keywords", {}).get("num_training_steps")
    return next((getattr(scheduler, name) for name in _LENGTHS if hasattr(scheduler, name)), None)
