"""How much of the time the peers compute, and which settings would raise that.

An exchange is taken to last some round trips, plus a time for each byte. Both are read off the
run's own steps, so they hold for its links, its routes and its plan.
"""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

import numpy as np

from gradnet.monitor.reports import StepRecord, Tuning
from gradnet.protocol.coordinator.runs import Run
from gradnet.protocol.coordinator.step import Step
from gradnet.protocol.fields import Streaming
from gradnet.tensors.codecs import codec_for
from gradnet.tensors.framing import EXACT
from gradnet.tensors.layout import Layout

_LOW, _AIM = 0.9, 0.94  # Shares of the time. The aim is higher, as a forecast is rough.
_STEPS, _LEAST_STEPS = 15, 3
_ROUND_TRIPS = 5  # From one peer's hand-in until it has the commit, beyond the bytes' time.
_CODING_SECONDS = 10e-9  # For a value, on its way through a peer, a reducer and a peer again.
_PAUSE_SECONDS, _COPYING_SECONDS = 0.003, 50e-9  # What overlap can't hide: once, and for a value.
_MARGIN = 1.5
_FRAGMENTS = 4  # More shorten the overlap little, as each costs its round trips.
_CODECS = ("int8", "int4")
_WORTH_ROUNDING = 0.8  # A stronger codec must cut an exchange to this fraction of its time.


class _Timing(NamedTuple):
    """Of one step."""

    share: float
    """Over all its peers."""
    computing: float
    batch_seconds: float
    """Both of the peer that has computed longest."""
    waited: float
    """For how long that peer wasn't computing."""
    exchange: float
    round_trip: float
    values: float
    wire_bytes: float


class Advisor:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._timings: deque[_Timing] = deque(maxlen=_STEPS)
        self._streaming: Streaming | None = None

    def on_commit(self, step: Step, layout: Layout, record: StepRecord) -> None:
        members = self._run.members.by_name
        paces = {n: c.pace for n, c in step.contributions.items() if c.pace and c.weight}
        seconds = sum(pace.seconds for pace in paces.values())
        if record.skipped or not 0 < seconds < math.inf:
            return
        busiest = max(paces.values(), key=lambda pace: pace.computing)
        round_trip = max((members[n].transit_seconds for n in paces if n in members), default=0.0)
        segments = layout.expanded().segments
        timing = _Timing(
            share=min(1.0, sum(pace.computing for pace in paces.values()) / seconds),
            computing=busiest.computing,
            batch_seconds=busiest.computing / max(busiest.batches, 1),
            waited=max(0.0, busiest.seconds - busiest.computing),
            exchange=round_trip + record.network_seconds + record.overlapped * busiest.computing,
            round_trip=round_trip,
            values=sum((span.stop - span.start) // span.dtype.itemsize for span in segments),
            wire_bytes=record.wire_bytes,
        )
        self._timings.append(timing)
        self._streaming = busiest.streaming

    def report(self) -> tuple[float | None, Tuning | None]:
        """The share of the time in which peers compute, and advice if exchanges keep that low."""
        if len(self._timings) < _LEAST_STEPS or not self._run.members:
            return None, None
        usual = _Timing(*map(median, zip(*self._timings, strict=True)))
        advisable = len(self._run.members) > 1 and usual.batch_seconds > 1e-6 and usual.wire_bytes
        forecast = _Forecast(usual, self._run.config.compression, self._streaming)
        # Else peers wait for each other, which no codec cures.
        low = advisable and max(forecast.share_now, forecast.share_with(forecast.codec)) < _LOW
        return usual.share, forecast.tuning() if low else None


class _Forecast(NamedTuple):
    usual: _Timing
    codec: str
    streaming: Streaming | None

    @property
    def share_now(self) -> float:
        return self.usual.computing / (self.usual.computing + self.usual.waited)

    def share_with(self, codec: str) -> float:
        """If nothing else changes."""
        usual, overlap = self.usual, self.streaming.overlap if self.streaming else 0
        waiting = max(0.0, self._seconds(codec, usual.values) - overlap * usual.batch_seconds)
        return usual.computing / (usual.computing + waiting)

    def tuning(self) -> Tuning:
        """The mildest codec that is enough, or else streaming DiLoCo."""
        usual, ours = self.usual, _bytes_per_value(self.codec)
        stronger = [codec for codec in _CODECS if _bytes_per_value(codec) < ours]
        if codec := next((c for c in stronger if self.share_with(c) >= _AIM), None):
            return Tuning(compression=codec, text=f"Give the coordinator --compression {codec}.")
        before = self.streaming or Streaming(1, 1, 0)
        fragments = max(before.fragments, _FRAGMENTS)
        values = usual.values * before.fragments / fragments
        codec = self.codec
        for other in stronger:
            if self._seconds(other, values) < _WORTH_ROUNDING * self._seconds(codec, values):
                codec = other
        overlap = math.ceil(_MARGIN * self._seconds(codec, values) / usual.batch_seconds)
        pause = (_PAUSE_SECONDS + _COPYING_SECONDS * values) / usual.batch_seconds
        between = max(overlap, pause / (1 - _AIM), before.local_steps / fragments)
        local_steps = fragments * math.ceil(between)
        keywords = f"local_steps={local_steps}, fragments={fragments}, overlap={overlap}"
        text = ("Give DiLoCo " if self.streaming else "In PyTorch, use DiLoCo with ") + keywords
        if codec != self.codec:
            text += f", and give the coordinator --compression {codec}"
        return Tuning(
            compression=codec,
            local_steps=local_steps,
            fragments=fragments,
            overlap=overlap,
            text=f"{text}.",
        )

    def _seconds(self, codec: str, values: float) -> float:
        """Of an exchange of so many values."""
        usual = self.usual
        fixed = min(usual.exchange, _ROUND_TRIPS * usual.round_trip)
        nbytes = values * _bytes_per_value(codec)
        coding = _CODING_SECONDS * values * (self.codec == EXACT != codec)
        return fixed + (usual.exchange - fixed) * nbytes / usual.wire_bytes + coding


def _bytes_per_value(compression: str) -> float:
    """Of float32, in which DiLoCo's moves travel."""
    codec = codec_for(compression, np.dtype(np.float32))
    return codec.size(8192, 4) / 8192 if codec else 4.0
