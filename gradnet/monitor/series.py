"""A run's course in a bounded number of points, each the mean over neighbouring steps."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradnet.monitor.reports import HistoryPoint, StepRecord
from gradnet.protocol.fields import MAX_SCALARS

MAX_POINTS = 500
_FIGURES = (
    *("compute_seconds", "waiting_seconds", "network_seconds"),
    *("contributors", "weight", "grad_norm", "gradient_bytes", "wire_bytes"),
)


@dataclass(slots=True)
class _Means:
    values: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def add(self, key: str, value: float | None, count: int = 1) -> None:
        if value is None or not math.isfinite(value):
            return
        if key in self.values or len(self.values) < MAX_SCALARS:
            self.counts[key] = total = self.counts.get(key, 0) + count
            part = count / total  # No running sum, which could overflow.
            self.values[key] = self.values.get(key, 0.0) * (1 - part) + value * part

    def absorb(self, other: "_Means") -> None:
        for key, value in other.values.items():
            self.add(key, value, other.counts[key])


@dataclass(slots=True)
class _Bucket:
    step: int = 0
    steps: int = 0
    time: float = 0.0
    figures: _Means = field(default_factory=_Means)
    scalars: _Means = field(default_factory=_Means)


class Series:
    def __init__(self, records: Iterable[StepRecord] = ()) -> None:
        self._buckets: list[_Bucket] = []
        self._width = 1
        for record in records:
            self.add(record)

    def add(self, record: StepRecord) -> None:
        """Take in the next committed step."""
        if not self._buckets or self._buckets[-1].steps == self._width:
            if len(self._buckets) == MAX_POINTS:
                self._halve()
            self._buckets.append(_Bucket())
        bucket = self._buckets[-1]
        bucket.step, bucket.time = record.step, record.committed_at
        bucket.steps += 1
        for key in _FIGURES:
            if not (record.skipped and key == "grad_norm"):
                bucket.figures.add(key, getattr(record, key))
        for key, value in record.scalars.items():
            bucket.scalars.add(key, value)

    def points(self) -> list[HistoryPoint]:
        return [
            HistoryPoint(
                step=b.step,
                steps=b.steps,
                time=b.time,
                scalars=b.scalars.values,
                **b.figures.values,
            )
            for b in self._buckets
        ]

    def _halve(self) -> None:
        for earlier, later in zip(self._buckets[::2], self._buckets[1::2], strict=True):
            later.steps += earlier.steps
            later.figures.absorb(earlier.figures)
            later.scalars.absorb(earlier.scalars)
        self._buckets = self._buckets[1::2]
        self._width *= 2
