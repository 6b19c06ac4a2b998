"""What a node says in a well-formed message, and the coordinator can't take as it stands."""

from dataclasses import replace

from gradnet.protocol import messages as m
from gradnet.protocol.ranges import merged
from gradnet.protocol.traffic import Finding
from gradnet.settings.limits import too_large

_MAX_COUNT = 2**62  # Counting on from here never reaches what a message can't hold.
_MIN_RATE, _MAX_RATE, _MAX_ROUND_TRIP = 1.0, 1e11, 10.0


def flaw_in(hello: m.Hello) -> str | None:
    """Why no peer can have said this. A run that was built on it would fail all the others."""
    commit = hello.commit
    counts = [n for n in commit.totals if isinstance(n, int)] if commit else []
    data = hello.claimed.data
    places = data.todo if data else ()
    if max(hello.claimed.step, *counts, *(stop for _, stop in places), 0) >= _MAX_COUNT:
        return "it counts further than any run"
    if data and (merged(places) != places or places[-1][1] > (data.epoch + 1) * data.data_set.size):
        return "its samples are out of order, or lie outside one epoch"
    if commit and commit.data is not None and len(commit.data) != commit.nbytes:
        return f"its commit carries {len(commit.data)} bytes, not {commit.nbytes}"
    if hello.contact.rate and hello.contact.rate < _MIN_RATE:
        return "its link carries less than a byte a second"
    return None


def bounded(message: m.Message, max_state_bytes: int) -> m.Message:
    """A member's message as the run is to take it."""
    if isinstance(message, m.Snapshot) and message.nbytes > max_state_bytes:
        reason = too_large("state", message.nbytes, max_state_bytes)
        return m.TransferBroke(message.transfer, reason)  # Another donor may do.
    if isinstance(message, m.Probed):
        return replace(message, findings=tuple(map(_measurable, message.findings)))
    return message


def _measurable(finding: Finding) -> Finding:
    """A plan's windows are a rate times a round trip, and have to fit in a message."""
    return finding._replace(
        round_trip=min(finding.round_trip, _MAX_ROUND_TRIP), rate=min(finding.rate, _MAX_RATE)
    )
