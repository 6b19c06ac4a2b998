"""How each peer's gradients have compared with the results, over its recent steps.

Distance finds gradients that are too large. Where noise outweighs the signal, as with small
batches, a flipped or random gradient is no further off than an honest one. Only its direction
gives it away, and only over many steps.
"""

import math
from dataclasses import dataclass
from statistics import median

from gradnet.tensors.measures import Measure
from gradnet.tensors.norms import Norm

MEMORY = 50
"""Running means weigh a peer's first so many steps alike, and then let older ones fade."""
_FEWEST_PEERS = 3  # Of two that differ, neither is the odd one.
_FEWEST_STEPS = 10
_FAR = 3.0
_ASTRAY = 0.5
_RETURN = 0.8  # An outlier has to come back this far within a limit, so that the flag is steady.
_WIDEST_RATIO = 1000.0  # So that one freak step is soon forgotten.
_ROUNDING = 1e-3  # A distance below this share of the result's norm tells nothing.


@dataclass(slots=True)
class Standing:
    steps: int = 0
    log_distance: float = 0.0
    cosine: float = 0.0
    outlier: str | None = None
    """Why it is one."""

    def add(self, ratio: float, cosine: float) -> None:
        self.steps += 1
        rate = 1 / min(self.steps, MEMORY)
        ratio = min(max(ratio, 1 / _WIDEST_RATIO), _WIDEST_RATIO)
        self.log_distance += rate * (math.log(ratio) - self.log_distance)
        self.cosine += rate * (cosine - self.cosine)

    def verdict(self, usual_cosine: float) -> str | None:
        if self.steps < _FEWEST_STEPS:
            return None
        slack, distance = _RETURN if self.outlier else 1.0, math.exp(self.log_distance)
        if distance > _FAR * slack:
            return f"its gradients are {distance:.3g} times as far from the results as is usual"
        if usual_cosine > 0 and self.cosine < usual_cosine * _ASTRAY / slack:
            return (
                f"its gradients' cosine with the results is {self.cosine:.2f}, "
                f"where {usual_cosine:.2f} is usual"
            )
        return None


def judge(standings: dict[str, Standing], measures: dict[str, Measure], result: Norm) -> list[str]:
    """Take in one step. Returns the peers that have become outliers, or ceased to be."""
    if len(standings) < _FEWEST_PEERS:
        return []
    usual = max(median(m.distance.units for m in measures.values()), _ROUNDING * result.units)
    if not usual:
        return []
    for name, standing in standings.items():
        standing.add(measures[name].distance.units / usual, _cosine(measures[name], result))
    usual_cosine, changed = median(standing.cosine for standing in standings.values()), []
    for name, standing in standings.items():
        before, standing.outlier = standing.outlier, standing.verdict(usual_cosine)
        if bool(before) != bool(standing.outlier):
            changed.append(name)
    return changed


def _cosine(measure: Measure, result: Norm) -> float:
    """By the law of cosines. 0 if one side is so much shorter that rounding hides the angle."""
    short, long = sorted((measure.norm.units, result.units))
    if short <= long * 1e-5:
        return 0.0
    short, opposite = short / long, min(measure.distance.units / long, 2.0)
    return min(max((1 + short**2 - opposite**2) / (2 * short), -1.0), 1.0)
