"""Reduces the uploads of a share while they arrive, and hands out its result while that grows.

A shard is whatever whole blocks every contributor has delivered, once there are enough to be worth
a call. So it is small on a slow link, where latency counts, and a whole lap on a fast one.
"""

import asyncio
from collections.abc import AsyncIterator, Callable

import numpy as np

from gradnet.protocol.events import NoMemory, NonFinite, Reduced
from gradnet.protocol.traffic import Assign
from gradnet.reducer.summation import Summation, failure_of
from gradnet.tensors.buffers import Buffers
from gradnet.tensors.layout import BLOCK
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

    After a failure its streams stand still until `end`. If they broke instead, their peers might
    tell the coordinator so before it has heard the true cause.
    """

    def __init__(
        self,
        order: Assign,
        report: Callable[[Reduced | NonFinite | NoMemory], None],
        buffers: Buffers | None = None,
    ) -> None:
        self.order = order
        self._report = report
        self._framing = framing = order.framing
        self._share = share = order.share
        self._origin = framing.offsets[share.start]
        self.size = framing.size(share.blocks)
        self.received = dict.fromkeys(order.contributors, 0)
        """The bytes of each upload so far."""
        # An upload waits for the other copies in a ring, which each lap of blocks fills anew.
        window = min(WINDOW_BYTES, ALL_WINDOWS_BYTES // len(self.received))
        self._lap = max(2, min(window // BLOCK, len(share.blocks)))
        self._ring_bytes = max(framing.size(self._lap_of(b)) for b in share.blocks[:: self._lap])
        self._rings = {key: np.empty(self._ring_bytes, np.uint8) for key in self.received}
        least = share.window // 4 if share.window else len(framing.blocks) // 100
        self._shard = max(1, min(least, self._lap // 4))
        self._buffers = buffers
        # Made with the first shard: by then a dropped attempt's streams have let go of its memory.
        self._summation: Summation | None = None
        self._done = share.start
        self._grown = asyncio.Event()
        self._failed = self._ended = False

    @property
    def nbytes(self) -> int:
        """The memory that the attempt holds."""
        return self.size + self._ring_bytes * len(self._rings)

    def starved(self) -> set[str]:
        """The peers whose copy of the next shard is missing. The others wait for them."""
        needed = 0 if self._failed else self._needed()
        return {key for key, received in self.received.items() if received < needed}

    async def room(self, key: str) -> memoryview:
        """Where the next bytes of an unfinished upload go. It waits while that is a lap ahead."""
        offsets, at = self._framing.offsets, self._origin + self.received[key]
        lap = self._lap_of(self._framing.blocks_in(at))
        start, stop = at - offsets[lap.start], self._framing.size(lap)
        while True:
            self._check()
            free = stop
            if self._done < lap.start:
                free = min(stop, offsets[self._done] - offsets[lap.start - self._lap])
            if free > start and not self._failed:
                return self._rings[key].data[start:free]
            await self._grown.wait()

    def filled(self, key: str, count: int) -> None:
        """So many bytes of the last `room` are in."""
        self._check()
        lagged = self.received[key] < self._needed()
        self.received[key] += count
        if lagged and not self._failed:
            self._reduce()

    async def result(self, start: int) -> memoryview:
        """Some of the result's bytes from `start` on, once they are final."""
        while True:
            self._check()
            final = self._framing.offsets[self._done] - self._origin
            if final > start and self._summation:
                return self._summation.wire.data[start : min(final, start + _WRITE_BYTES)]
            await self._grown.wait()

    async def shards(self) -> AsyncIterator[list[memoryview]]:
        sent = 0
        while sent < self.size:
            shard = await self.result(sent)
            sent += len(shard)
            yield [shard]

    def end(self) -> None:
        """Make whatever waits here raise `AttemptEndedError`."""
        self._ended = True
        self._summation = None  # A stream's traceback may keep this object until it is collected.
        self._grown.set()

    def _check(self) -> None:
        if self._ended:
            raise AttemptEndedError("the attempt has ended")

    def _lap_of(self, block: int) -> range:
        start = block - (block - self._share.start) % self._lap
        return range(start, min(start + self._lap, self._share.stop))

    def _needed(self) -> int:
        """The bytes of an upload up to the end of the next shard. No shard crosses a lap's end."""
        stop = min(self._done + self._shard, self._lap_of(self._done).stop)
        return self._framing.offsets[stop] - self._origin

    def _reduce(self) -> None:
        framing, least = self._framing, min(self.received.values())
        if least < self._needed():
            return
        ready = framing.blocks_in(self._origin + least)
        try:
            summation = self._summation = self._summation or Summation(self.order, self._buffers)
            while summation.done < ready:
                lap = self._lap_of(summation.done)
                start = framing.size(range(lap.start, summation.done))
                summation.add([ring[start:] for ring in self._rings.values()], min(ready, lap.stop))
        except (NonFiniteError, MemoryError) as error:
            self._failed, self._summation = True, None
            self._report(failure_of(self.order, error))
            return
        self._done = ready
        self._grown.set()
        self._grown.clear()
        if ready == self._share.stop:
            self._report(summation.result())
