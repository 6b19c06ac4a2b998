"""How much a contributor may have under way to each reducer."""

from statistics import median

from gradnet.protocol.traffic import Share
from gradnet.tensors.framing import Framing

_LEAST_SHARD, _LARGEST_SHARD = 8 * 1024, 256 * 1024
_QUEUE_SECONDS = 0.005
_MAX_SLACK = 64.0
_GAIN = 0.9
_LATE = 1.5  # An attempt is late if it takes so many times the forecast,
_LATE_SECONDS = 0.1  # and is worth a new survey if that is so much longer,
_LATE_IN_A_ROW = 3  # so often.
_FIRST_PAUSE = 30.0


class Windows:
    """They grow if attempts are late, as when round trips have become longer than was measured.

    Growth that gains nothing is taken back: an overflowing queue makes attempts late too.
    """

    def __init__(self) -> None:
        self.expected = 0.0
        """Seconds for the attempt under way, if it has windows."""
        self.slack = 1.0
        """The factor by which they have grown."""
        self._grown_after: float | None = None  # How late the attempt before this one was.
        self._late = 0
        self._pause, self._doubt_at = _FIRST_PAUSE, 0.0

    def under_way(self, rate: float, round_trip: float) -> float:
        """The bytes that keep a contributor's link busy, and overflow no queue on the way."""
        return rate * (2 * round_trip + _QUEUE_SECONDS)

    def finished(self, seconds: float) -> None:
        if self.expected:
            late = seconds > _LATE * self.expected
            lateness, before = seconds / self.expected, self._grown_after
            grow = late and not (before and lateness > _GAIN * before)
            factor = 2 if grow else 0.5 if late else 0.9
            self.slack = min(max(1, self.slack * factor), _MAX_SLACK)
            self._grown_after = lateness if grow else None
            self._late = self._late + 1 if late and seconds > self.expected + _LATE_SECONDS else 0
            self._pause = self._pause if late else _FIRST_PAUSE

    def doubts_the_rates(self, now: float) -> bool:
        """Ever more rarely while steps stay late, since a processor may be what holds them up."""
        if self._late < _LATE_IN_A_ROW or now < self._doubt_at:
            return False
        self._late, self._doubt_at, self._pause = 0, now + self._pause, 2 * self._pause
        return True


def shares_for(
    sizes: list[tuple[int, int]], framing: Framing, under_way: float, slack: float = 1.0
) -> tuple[Share, ...]:
    """For nodes and their numbers of blocks. A contributor may have so many bytes `under_way`."""
    least = max(_LEAST_SHARD, framing.grain)
    usual = median(size for _, size in sizes) / len(framing.blocks) * framing.nbytes
    ahead = slack * max(under_way / framing.nbytes, 2 * least / usual)
    shares, start = [], 0
    for node, size in sizes:
        nbytes = framing.size(range(start, start + size))
        window = max(round(nbytes * ahead), 2 * least) if under_way else 0
        shard = min(max(window // 6 or framing.nbytes // 100, least), _LARGEST_SHARD)
        shares.append(Share(node, start, start + size, window, shard))
        start += size
    return tuple(shares)
