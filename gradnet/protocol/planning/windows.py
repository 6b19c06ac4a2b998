"""How many bytes a contributor may have in flight to each reducer, and in shards of what size."""

from statistics import median

from gradnet.protocol.fields import Share
from gradnet.tensors.framing import Framing

_LEAST_SHARD, _LARGEST_SHARD = 8 * 1024, 256 * 1024
_MAX_SLACK = 64.0
_GAIN = 0.9  # Larger windows have helped if they cut the lateness to this fraction.
_LATE = 1.5  # An attempt is late if it takes this many times the forecast.
_LATE_SECONDS, _LATE_IN_A_ROW = 0.1, 3  # After attempts so late, the links are measured again.
_FIRST_PAUSE = 30.0


class Windows:
    """Widens the upload windows if attempts are late, as when round trips have become longer.

    Growth that gains nothing is taken back: an overflowing queue makes attempts late too.
    """

    def __init__(self) -> None:
        self.slack = 1.0
        """The factor by which the windows have grown."""
        self._expected = 0.0
        self._grown_after: float | None = None  # How late the attempt before this one was.
        self._late = 0
        self._pause, self._doubt_at = _FIRST_PAUSE, 0.0

    def expect(self, seconds: float) -> None:
        """The forecast for the attempt that is being planned, or 0 if it has no windows."""
        self._expected = seconds

    def finished(self, seconds: float) -> None:
        if self._expected:
            late = seconds > _LATE * self._expected
            lateness, before = seconds / self._expected, self._grown_after
            grow = late and not (before and lateness > _GAIN * before)
            factor = 2 if grow else 0.5 if late else 0.9
            self.slack = min(max(1, self.slack * factor), _MAX_SLACK)
            self._grown_after = lateness if grow else None
            self._late = self._late + 1 if late and seconds > self._expected + _LATE_SECONDS else 0
            self._pause = self._pause if late else _FIRST_PAUSE

    def doubts_the_rates(self, now: float) -> bool:
        return self._late >= _LATE_IN_A_ROW and now >= self._doubt_at

    def pause_doubts(self, now: float) -> None:
        """Each pause is twice the last, since it may be a processor that makes the steps late."""
        self._late, self._doubt_at, self._pause = 0, now + self._pause, 2 * self._pause


def shares_for(
    sizes: list[tuple[int, int]], framing: Framing, in_flight: float, slack: float = 1.0
) -> tuple[Share, ...]:
    """`sizes` pairs each node with its blocks. A contributor may have `in_flight` bytes in all."""
    least = max(_LEAST_SHARD, framing.grain)
    usual = median(size for _, size in sizes) / len(framing.blocks) * framing.nbytes
    ahead = slack * max(in_flight / framing.nbytes, 2 * least / usual)
    shares, start = [], 0
    for node, size in sizes:
        nbytes = framing.size(range(start, start + size))
        window = max(round(nbytes * ahead), 2 * least) if in_flight else 0
        shard = min(max(window // 4 or framing.nbytes // 100, least), _LARGEST_SHARD)
        shares.append(Share(node, start, start + size, window, shard))
        start += size
    return tuple(shares)
