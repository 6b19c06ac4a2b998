"""Reduces the uploads of a share while they arrive, and hands out its result while that grows.

Each upload waits for the others in a ring buffer. A lap is the run of blocks that fills the ring
once. A shard is whatever every contributor has delivered, once that reaches the plan's least size.
So shards are small on a slow link, where latency counts, and a whole lap on a fast one.
"""

import asyncio
import itertools
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable

from gradnet.protocol.messages import Assign, ShareFailed, ShareReduced
from gradnet.reducer.summation import Summation, no_memory, non_finite
from gradnet.tensors.buffers import BufferPool
from gradnet.tensors.layout import BLOCK, Bytes
from gradnet.tensors.rules import NonFiniteError

WINDOW_BYTES = 2**20
"""How far one upload may run ahead of the slowest, counted before compression."""
ALL_WINDOWS_BYTES = 16 * 2**20
"""With many peers the windows shrink to fit this, down to two blocks each."""
_WRITE_BYTES = 2**20


class AttemptEndedError(ConnectionError):
    """The attempt was dropped, so its streams have no more use."""


class Pipeline:
    """Unless it is ended first, it calls `report` once, with the outcome.

    A result or a NaN is reported only once every upload is confirmed, since a damaged upload could
    have caused either. So after a NaN the uploads run to their end, and are answered with zeros.

    If memory runs out, its streams stand still until `end`. If they broke instead, their peers
    might report that before the coordinator has heard the true cause.
    """

    def __init__(
        self,
        order: Assign,
        report: Callable[[ShareReduced | ShareFailed], None],
        buffers: BufferPool | None = None,
        rings: BufferPool | None = None,
    ) -> None:
        self.order = order
        self._report = report
        self._framing = framing = order.framing
        self._share = share = order.share
        self._origin = framing.offsets[share.start]
        self.size = framing.size(share.blocks)
        self.received = dict.fromkeys(order.contributors, 0)
        """The bytes of each upload so far."""
        # With several shares, reducers may be on one machine and share its cache.
        window = WINDOW_BYTES if self.size == framing.nbytes else WINDOW_BYTES // 2
        window = min(window, ALL_WINDOWS_BYTES // len(self.received))
        window = min(window, 2 * share.window) if share.window and not framing.lossy else window
        starts = share.blocks[:: max(2, window // BLOCK)]
        self._laps = [framing.offsets[block] - self._origin for block in (*starts, share.stop)]
        longest = max(stop - start for start, stop in itertools.pairwise(self._laps))
        self._ring_bytes = longest + -longest % 64
        memory = (rings or BufferPool()).take(self._ring_bytes * len(self.received))
        self._rings = dict(zip(self.received, memory.reshape(-1, self._ring_bytes), strict=True))
        self._buffers = buffers
        # Made with the first shard: by then a dropped attempt's streams have let go of its memory.
        self._summation: Summation | None = None
        self._done = 0
        self._needed = self._next_shard()
        self._grown = asyncio.Event()
        self._unconfirmed = set(self.received)
        self._outcome: ShareReduced | ShareFailed | None = None
        self._failed = self._ended = False

    @property
    def nbytes(self) -> int:
        """The memory that the attempt holds."""
        return self.size + self._ring_bytes * len(self._rings)

    @property
    def wire(self) -> Bytes | None:
        """The share's result, once it is whole."""
        return self._summation.wire if self._summation and self._outcome else None

    def awaited(self) -> tuple[int, ...]:
        """The contributors whose copy of the next shard, or whose checksum, is missing."""
        if self._failed:
            return ()
        if self._done == self.size:
            return tuple(self._unconfirmed)
        return tuple(node for node, received in self.received.items() if received < self._needed)

    async def room(self, node: int) -> memoryview:
        """Where the next bytes of an unfinished upload go. It waits while that is a lap ahead."""
        while not (room := self.room_now(node)):
            self._check()
            await self._grown.wait()
        return room

    def room_now(self, node: int) -> memoryview:
        """As `room`, but empty where that would wait or raise, and once the upload is whole."""
        if self._ended or self._failed:
            return memoryview(b"")
        at = self.received[node]
        lap = self._lap_at(at)
        free = len(lap)
        if self._done < lap.start:
            free = min(free, self._done - self._lap_at(self._done).start)
        return self._rings[node].data[at - lap.start : free]

    def filled(self, node: int, count: int) -> None:
        """So many bytes of the last `room` are in."""
        self._check()
        lagged = self.received[node] < self._needed
        self.received[node] += count
        if lagged and not self._failed:
            self._reduce()

    def confirm(self, node: int) -> None:
        """The whole upload of `node` is in, and is what its peer sent."""
        self._unconfirmed.discard(node)
        if self._outcome and not self._unconfirmed:
            self._report(self._outcome)

    async def result(self, start: int) -> memoryview:
        """Some of the result's bytes from `start` on, once they are final."""
        while True:
            self._check()
            if (stop := min(self._done, start + _WRITE_BYTES)) > start and not self._failed:
                if self._summation:
                    return self._summation.wire.data[start:stop]
                return memoryview(bytes(stop - start))
            await self._grown.wait()

    async def shards(self) -> AsyncIterator[list[memoryview]]:
        sent = 0
        while sent < self.size:
            shard = await self.result(sent)
            sent += len(shard)
            yield [shard]

    def end(self) -> None:
        """Make whatever waits here raise `AttemptEndedError`."""
        self._ended, self._rings = True, {}
        # A stream's traceback may keep this object until it is collected.
        self._summation = self._outcome = None
        self._grown.set()

    def _check(self) -> None:
        if self._ended:
            raise AttemptEndedError("the attempt has ended")

    def _lap_at(self, position: int) -> range:
        following = min(bisect_right(self._laps, position), len(self._laps) - 1)
        return range(self._laps[following - 1], self._laps[following])

    def _next_shard(self) -> int:
        """The earliest end of the next shard. It is within the lap, as the ring holds no more."""
        wanted = self._done + max(self._share.min_shard_bytes, self._framing.grain)
        stop = min(wanted, self._lap_at(self._done).stop)
        return self._framing.reducible(self._origin + stop) - self._origin

    def _reduce(self) -> None:
        origin, least = self._origin, min(self.received.values())
        if least < self._needed:
            return
        ready = self._framing.reducible(origin + least) - origin
        try:
            if not self._outcome:
                self._sum(ready)
        except NonFiniteError as error:
            self._outcome, self._summation = non_finite(self.order, error), None
        except MemoryError:
            self._failed, self._summation = True, None
            self._report(no_memory(self.order))
            return
        self._done = ready
        self._needed = self._next_shard()
        self._grown.set()
        self._grown.clear()

    def _sum(self, ready: int) -> None:
        summation = self._summation = self._summation or Summation(self.order, self._buffers)
        while self._done < ready:
            lap = self._lap_at(self._done)
            copies = [ring[self._done - lap.start :] for ring in self._rings.values()]
            summation.add(copies, self._origin + min(ready, lap.stop))
            self._done = summation.done - self._origin
        if ready == self.size:
            self._outcome = summation.result()
