"""Finds the peers that slow a run, by sampling whom it waits for at every tick."""

import math
import statistics
from collections.abc import Collection
from logging import INFO, WARNING

from gradnet.protocol.outbox import Outbox
from gradnet.protocol.roster import Roster, Seat
from gradnet.reports import Cause

_MEMORY_SECONDS, _MEMORY_STEPS = 10.0, 5  # Older samples fade with the longer of the two.
_LEAST_SECONDS = 2.0
_STRAGGLING, _RECOVERED = 0.25, 0.1  # Shares of the time; apart, so that a verdict doesn't flap.
_WORDS: dict[Cause, str] = {"compute": "to hand in", "network": "to move its bytes"}


class Blame:
    def __init__(self, roster: Roster, out: Outbox) -> None:
        self._roster = roster
        self._out = out
        self._seconds = 0.0  # Sampled so far, faded like the seats' `delays`.

    def sample(self, needed: Collection[str], cause: Cause, seconds: float, pace: float) -> None:
        """The run has waited `seconds` for `needed`. Its steps take about `pace` seconds."""
        seats = self._roster.members.values()
        if not seats:
            return
        kept = math.exp(-seconds / max(_MEMORY_SECONDS, _MEMORY_STEPS * pace))
        self._seconds = self._seconds * kept + seconds
        few = 2 * len(needed) <= len(seats)  # What most peers do is the run's pace, not a delay.
        for seat in seats:
            for key in seat.delays:
                seat.delays[key] *= kept
            if few and seat.name in needed:
                seat.delays[cause] = seat.delays.get(cause, 0.0) + seconds
            seat.waited_for = sum(seat.delays.values()) / max(self._seconds, _LEAST_SECONDS)
        usual = statistics.median_low(seat.waited_for for seat in seats)
        for seat in seats:
            self._judge(seat, usual)

    def _judge(self, seat: Seat, usual: float) -> None:
        was, seat.straggling = seat.straggling, None
        floor = max(_RECOVERED, 1.5 * usual) if was else max(_STRAGGLING, 3 * usual)
        if seat.waited_for >= floor and self._seconds >= _LEAST_SECONDS:
            seat.straggling = max(seat.delays, key=seat.delays.__getitem__)
        if seat.straggling and not was:
            self._out.log(WARNING, complaint(seat), "straggling", seat.name)
        elif was and not seat.straggling:
            self._out.log(INFO, f"{seat.name} no longer slows the run", "recovered", seat.name)


def complaint(seat: Seat) -> str:
    """What a straggler costs."""
    why = _WORDS[seat.straggling or "compute"]
    return f"{seat.name} slows the run, which waits {seat.waited_for:.0%} of the time for it {why}"
