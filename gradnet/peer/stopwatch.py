"""Measures how the caller's time divides between its own work and its calls of the peer."""

import time

from gradnet.protocol.fields import Pace, Streaming


class Stopwatch:
    def __init__(self) -> None:
        self._entered = self._left = time.perf_counter()
        self._lap_began: float | None = None
        self._computing = 0.0

    def enter_call(self) -> None:
        self._entered = time.perf_counter()
        self._computing += self._entered - self._left

    def leave_call(self) -> None:
        self._left = time.perf_counter()

    def lap(self, batches: int, streaming: Streaming | None) -> Pace | None:
        """Call it inside each call that hands in. The first has nothing to be measured from."""
        began, computing = self._lap_began, self._computing
        self._lap_began, self._computing = self._entered, 0.0
        return None if began is None else Pace(self._entered - began, computing, batches, streaming)
