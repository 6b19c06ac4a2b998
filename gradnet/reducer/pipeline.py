"""Reduces uploads while they arrive, and hands out the result while it grows.

A shard is whatever whole blocks every contributor has delivered, once that is a hundredth of the
gradient. So it is small on a slow link, where latency counts, and a whole window on a fast one,
where the cost per call does.
"""

import asyncio
from collections.abc import AsyncIterator, Callable

import numpy as np

from gradnet.protocol.actions import Reduce
from gradnet.protocol.events import NoMemory, NonFinite, Reduced
from gradnet.reducer.summation import Summation
from gradnet.tensors.buffers import Buffers
from gradnet.tensors.layout import BLOCK
from gradnet.tensors.rules import NonFiniteError

WINDOW_BYTES = 2**20
"""How far one upload may run ahead of the slowest."""
ALL_WINDOWS_BYTES = 16 * 2**20
"""With many peers the windows shrink to fit this, down to two blocks each."""
_WRITE_BYTES = 2**20


class AttemptEndedError(Exception):
    """The attempt was dropped, so its streams have no more use."""


class Pipeline:
    """One streamed attempt. Unless it is ended first, it calls `report` once, with the outcome."""

    def __init__(
        self,
        order: Reduce,
        report: Callable[[Reduced | NonFinite | NoMemory], None],
        buffers: Buffers | None = None,
    ) -> None:
        self.order = order
        self._report = report
        self._size = order.layout.nbytes
        names = list(order.contributions)
        window = min(WINDOW_BYTES, ALL_WINDOWS_BYTES // len(names), self._size)
        self._window = max(2, window // BLOCK) * BLOCK
        # Byte n of an upload waits for the other copies at n modulo the window.
        self._rings = {name: np.empty(self._window, np.uint8) for name in names}
        self._received = dict.fromkeys(names, 0)
        self._shard = max(1, min(self._size // 100, self._window // 4) // BLOCK) * BLOCK
        self._buffers = buffers
        # Made with the first shard: by then a dropped attempt's streams have let go of its memory.
        self._summation: Summation | None = None
        self._done = 0
        self._grown = asyncio.Event()
        self._ended = False

    @property
    def nbytes(self) -> int:
        """The memory that the attempt holds."""
        return self._size + self._window * len(self._rings)

    def starved(self) -> set[str]:
        """The peers whose copy of the next shard is missing. The others wait for them."""
        needed = min(self._done + self._shard, self._size)
        return {name for name, received in self._received.items() if received < needed}

    def has_all(self, name: str) -> bool:
        return self._received[name] == self._size

    async def feed(self, name: str, data: bytes) -> None:
        """Take the next bytes of an upload, waiting while it is a window ahead."""
        ring, rest = self._rings[name].data, memoryview(data)
        while rest:
            self._check()
            position = self._received[name]
            offset = position % self._window
            room = min(self._window - offset, self._done + self._window - position)
            if not room:
                await self._grown.wait()
                continue
            count = min(room, len(rest))
            ring[offset : offset + count] = rest[:count]
            rest = rest[count:]
            self._received[name] = position + count
            if position < self._done + self._shard:  # Else it can't be the one that lagged.
                self._reduce()

    async def shards(self) -> AsyncIterator[memoryview]:
        """The result's bytes, as they become final."""
        sent = 0
        while sent < self._size:
            self._check()
            stop = min(self._done, sent + _WRITE_BYTES)
            if stop == sent or not self._summation:
                await self._grown.wait()
            else:
                yield self._summation.flat.data[sent:stop]
                sent = stop

    def end(self) -> None:
        """Make every waiting `feed` and `shards` raise `AttemptEndedError`."""
        self._ended = True
        self._summation = None  # A stream's traceback may keep this object until it is collected.
        self._grown.set()

    def _check(self) -> None:
        if self._ended:
            raise AttemptEndedError

    def _reduce(self) -> None:
        ready = min(self._received.values())
        if ready < self._size:
            ready -= ready % BLOCK
        if ready < min(self._done + self._shard, self._size):
            return
        try:
            summation = self._summation = self._summation or Summation(
                self.order.layout, self.order.rule, self._buffers
            )
            while summation.done < ready:
                offset = summation.done % self._window
                stop = min(offset + ready - summation.done, self._window)
                summation.add([ring[offset:stop] for ring in self._rings.values()])
        except MemoryError:
            self.end()
            self._report(NoMemory())
            return
        except NonFiniteError as error:
            self.end()
            self._report(NonFinite(self.order.names(error.positions)))
            return
        self._done = ready
        self._grown.set()
        self._grown.clear()
        if ready == self._size:
            self._report(summation.result())
