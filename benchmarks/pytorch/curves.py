"""What a training run has reached on its way, and the file that keeps it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.pytorch.team import Method


class Point(NamedTuple):
    step: int
    loss: float
    sent: int
    seconds: float


class Curve(NamedTuple):
    method: Method
    points: list[Point]

    @property
    def label(self) -> str:
        if self.method.system != "diloco":
            return "averaging at every step"
        outer = "outer {:g}, {:g}".format(*self.method.outer) if self.method.outer else "defaults"
        return f"DiLoCo, H = {self.method.local_steps}, {outer}"


def save(curves: Sequence[Curve], path: Path) -> None:
    path.write_text(json.dumps(curves))


def load(path: Path) -> list[Curve]:
    return [
        Curve(Method(*method), [Point(*point) for point in points])
        for method, points in json.loads(path.read_text())
    ]
