"""How each peer's gradients have compared with the results, over its recent steps.

Distance finds gradients that are too large. Where noise outweighs the signal, as with small
batches, a flipped or random gradient is no further off than an honest one. Only its direction
gives it away, and only in the steps in which the group has a direction.
"""

import math
from dataclasses import dataclass, field
from statistics import median

from gradnet.tensors.measures import Measure
from gradnet.tensors.norms import Norm

MEMORY = 50
"""Running means weigh a peer's first so many steps alike, and then let older ones fade."""
_FEWEST_PEERS = 3  # Of two that differ, neither is the odd one.
_FEWEST_STEPS = 10
_FAR = 3.0  # Times the usual distance.
_ASTRAY = 0.5  # Times the usual cosine.
_AGREEMENT = 1.2  # Times 1/√peers, which is the cosine of pure noise with a mean that holds it.
_RETURN = 0.8  # An outlier has to come back this far within a limit, so that the flag is steady.
_WIDEST_RATIO = 1000.0  # So that one freak step is soon forgotten.
_ROUNDING = 1e-3  # A distance below this share of the result's norm tells nothing.


@dataclass(slots=True)
class RunningMean:
    value: float = 0.0
    steps: int = 0

    def add(self, value: float) -> None:
        self.steps += 1
        self.value += (value - self.value) / min(self.steps, MEMORY)


@dataclass(slots=True)
class Trend:
    """One peer's running means."""

    log_distance: RunningMean = field(default_factory=RunningMean)
    """The logarithm of its distance from the result, over the group's median distance."""
    cosine: RunningMean = field(default_factory=RunningMean)
    usual_cosine: RunningMean = field(default_factory=RunningMean)
    """The group's median, over the same steps."""
    outlier: str | None = None
    """Why it is one."""

    @property
    def mean_distance(self) -> float | None:
        return math.exp(self.log_distance.value) if self.log_distance.steps else None

    @property
    def mean_cosine(self) -> float | None:
        return self.cosine.value if self.cosine.steps else None

    def verdict(self) -> str | None:
        slack, distance = _RETURN if self.outlier else 1.0, math.exp(self.log_distance.value)
        if self.log_distance.steps >= _FEWEST_STEPS and distance > _FAR * slack:
            return f"its gradients are {distance:.1f} times as far from the results as is usual"
        cosine, usual = self.cosine.value, self.usual_cosine.value
        if self.cosine.steps >= _FEWEST_STEPS and cosine < usual * _ASTRAY / slack:
            return f"its gradients' cosine with the results is {cosine:.2f}; {usual:.2f} is usual"
        return None


def judge(trends: dict[str, Trend], measures: dict[str, Measure], result: Norm) -> list[str]:
    """Take in one step. Returns the peers that have become outliers, or ceased to be."""
    if len(measures) < _FEWEST_PEERS:
        return []
    usual = max(median(m.distance.units for m in measures.values()), _ROUNDING * result.units)
    cosines = {name: _cosine(measure, result) for name, measure in measures.items()}
    usual_cosine, changed = median(cosines.values()), []
    for name, trend in trends.items():
        if usual:
            ratio = measures[name].distance.units / usual
            trend.log_distance.add(math.log(min(max(ratio, 1 / _WIDEST_RATIO), _WIDEST_RATIO)))
        if usual_cosine > _AGREEMENT / math.sqrt(len(measures)):
            trend.cosine.add(cosines[name])
            trend.usual_cosine.add(usual_cosine)
        before, trend.outlier = trend.outlier, trend.verdict()
        if bool(before) != bool(trend.outlier):
            changed.append(name)
    return changed


def _cosine(measure: Measure, result: Norm) -> float:
    """By the law of cosines. 0 if one side is so much shorter that rounding hides the angle."""
    short, long = sorted((measure.norm.units, result.units))
    if short <= long * 1e-5:
        return 0.0
    short, opposite = short / long, min(measure.distance.units / long, 2.0)
    return min(max((1 + short**2 - opposite**2) / (2 * short), -1.0), 1.0)
