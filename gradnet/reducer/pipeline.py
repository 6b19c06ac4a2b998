"""Reduces the uploads of a share while they arrive, and hands out its result while that grows.

Each upload waits for the others in a ring buffer of its own. A *lap* is a run of blocks that fills
a ring once. The *room* of an upload is the free part of its ring, where its next bytes go.
An upload that comes through shared memory is summed where it lies, in its stream's ring.

The next shard (see `tensors/layout.py`) is summed once all uploads have `min_shard_bytes` of it. So
shards are small on a slow link, where latency counts, and a whole lap on a fast one.
"""

import asyncio
import itertools
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable
from functools import partial

from gradnet.protocol.messages import Assign, ShareFailed, ShareReduced
from gradnet.reducer.summation import Summation, no_memory, non_finite
from gradnet.tensors.buffers import BufferPool
from gradnet.tensors.layout import BLOCK, Bytes
from gradnet.tensors.rules import NonFiniteError
from gradnet.transport import workers
from gradnet.transport.ring import RING_BYTES, Ring
from gradnet.transport.stream import CHECKSUM_BYTES

WINDOW_BYTES = 2**20
"""How far one upload may run ahead of the slowest, counted before compression."""
ALL_WINDOWS_BYTES = 16 * 2**20
"""With many peers the windows shrink to fit this, down to two blocks each."""
_WRITE_BYTES = 2**20


class AttemptEndedError(ConnectionError):
    """The attempt was dropped, so its streams have no more use."""


class Pipeline:
    """The reduction of one share. Unless it is ended first, it calls `report` with the outcome.

    A result or a NaN is reported only once every upload is confirmed, since a damaged upload could
    have caused either. So after a NaN the uploads run to their end, and are answered with zeros.

    If memory runs out, its streams stand still until `end`. If they broke instead, their peers
    might report that before the coordinator has heard the true cause.
    """

    def __init__(
        self,
        assignment: Assign,
        report: Callable[[ShareReduced | ShareFailed], None],
        buffers: BufferPool,
        rings: BufferPool,
    ) -> None:
        self.assignment = assignment
        self.attempt = assignment.step, assignment.attempt
        self._report = report
        self._framing = framing = assignment.framing
        self._share = share = assignment.share
        self._share_framing = assignment.share_framing
        self.size = self._share_framing.nbytes
        self.received = dict.fromkeys(assignment.contributors, 0)
        """The bytes of each upload so far."""
        # With several shares, reducers may be on one machine and share its cache.
        window = WINDOW_BYTES if self.size == framing.nbytes else WINDOW_BYTES // 2
        window = min(window, ALL_WINDOWS_BYTES // len(self.received))
        window = min(window, 2 * share.window) if share.window and not framing.lossy else window
        self._lap_bounds = self._share_framing.cuts(max(2, window // BLOCK))
        longest = max(stop - start for start, stop in itertools.pairwise(self._lap_bounds))
        self._ring_bytes = longest + -longest % 64
        memory = rings.take(self._ring_bytes * len(self.received))
        self._rings = dict(zip(self.received, memory.reshape(-1, self._ring_bytes), strict=True))
        self._shared: dict[int, Ring] = {}  # Each one's content begins at `_done`.
        self._buffers = buffers
        # Made with the first shard: by then a dropped attempt's streams have let go of its memory.
        self._summation: Summation | None = None
        self._done = 0  # The bytes of the share that are summed.
        self._shard_end = self._next_shard_end()
        self._result_grew = asyncio.Event()
        self.unconfirmed = set(self.received)
        self._outcome: ShareReduced | ShareFailed | None = None
        self.summing = False
        """Whether a thread is at work on the next shard."""
        self._out_of_memory = self._ended = False

    @property
    def nbytes(self) -> int:
        """The memory that the attempt holds."""
        return self.size + self._ring_bytes * len(self._rings)

    @property
    def wire(self) -> Bytes | None:
        """The share's result, once it is whole."""
        return self._summation.wire if self._summation and self._outcome else None

    @property
    def checksum(self) -> bytes:
        """That of the share's whole result, for a contributor that got it without any network."""
        outcome = self._outcome
        return (outcome.checksum if isinstance(outcome, ShareReduced) else 0).to_bytes(
            CHECKSUM_BYTES
        )

    def sum_in_place(self, node: int, ring: Ring) -> None:
        """Read the upload of `node` from `ring`. It needs no room, only `add_received`."""
        self._shared[node] = ring

    def awaited(self) -> tuple[int, ...]:
        """The contributors whose copy of the next shard, or whose checksum, is missing."""
        if self._out_of_memory:
            return ()
        if self._done == self.size:
            return tuple(self.unconfirmed)
        return tuple(node for node, count in self.received.items() if count < self._shard_end)

    async def wait_for_room(self, node: int) -> memoryview:
        """The room of an unfinished upload. One that is a lap ahead of the sum has to wait."""
        while not (room := self.room_now(node)):
            self._raise_if_ended()
            await self._result_grew.wait()
        return room

    def room_now(self, node: int) -> memoryview:
        """The room of an upload. It is empty if the upload must wait, is whole or has ended."""
        if self._ended or self._out_of_memory:
            return memoryview(b"")
        at = self.received[node]
        lap = self._lap_at(at)
        stop = len(lap)
        if self._done < lap.start:  # The ring still holds the unsummed end of the lap before.
            stop = min(stop, self._done - self._lap_at(self._done).start)
        return self._rings[node].data[at - lap.start : stop]

    def add_received(self, node: int, count: int) -> None:
        """Count the bytes that were written to an upload's room, and sum what is then ready."""
        self._raise_if_ended()
        lagged = self.received[node] < self._shard_end
        self.received[node] += count
        if lagged:
            self._reduce()

    def confirm(self, node: int) -> None:
        """The whole upload of `node` is in, and is what its peer sent."""
        self.unconfirmed.discard(node)
        self._report_if_certain()

    async def result(self, start: int) -> memoryview:
        """Some of the result's bytes from `start` on, once they are final."""
        while True:
            self._raise_if_ended()
            if (stop := min(self._done, start + _WRITE_BYTES)) > start and not self._out_of_memory:
                if self._summation:
                    return self._summation.wire.data[slice(*self._share_framing.place(start, stop))]
                return memoryview(bytes(stop - start))
            await self._result_grew.wait()

    async def shards(self) -> AsyncIterator[list[memoryview]]:
        sent = 0
        while sent < self.size:
            shard = await self.result(sent)
            sent += len(shard)
            yield [shard]

    def end(self) -> None:
        """Make whatever waits here raise `AttemptEndedError`."""
        self._ended, self._rings, self._shared = True, {}, {}
        # A stream's traceback may keep this object until it is collected.
        self._summation = self._outcome = None
        self._result_grew.set()

    def _raise_if_ended(self) -> None:
        if self._ended:
            raise AttemptEndedError("the attempt has ended")

    def _lap_at(self, position: int) -> range:
        following = min(bisect_right(self._lap_bounds, position), len(self._lap_bounds) - 1)
        return range(self._lap_bounds[following - 1], self._lap_bounds[following])

    def _next_shard_end(self) -> int:
        """The earliest end of the next shard. It is within the lap, as the ring holds no more."""
        least = min(self._share.min_shard_bytes, RING_BYTES // 4)  # A shared ring must hold it too.
        wanted = self._done + max(least, self._framing.grain)
        stop = min(wanted, self._lap_at(self._done).stop)
        return self._share_framing.reducible(stop)

    def _reduce(self) -> None:
        """Sum what is ready, lap by lap. A large shard goes to a thread, and uploads go on."""
        while self._done < self.size and not (self.summing or self._out_of_memory or self._ended):
            if (least := min(self.received.values())) < self._shard_end:
                return
            lap = self._lap_at(self._done)
            stop = min(self._share_framing.reducible(least), lap.stop)
            copies = [self._unsummed(node, lap) for node in self._rings]
            work = partial(self._sum, copies, stop)
            if workers.is_large(self._cost(stop - self._done) * len(copies)):
                self.summing = True
                workers.start(work).add_done_callback(partial(self._summed_on_thread, stop))
            else:
                self._summed(stop, work)

    def _cost(self, nbytes: int) -> int:
        """The work of summing so many bytes of one upload, as `workers.is_large` counts it."""
        if self._framing.lossy:
            return nbytes * self._framing.layout.nbytes // self._framing.nbytes
        return nbytes // workers.MEMORY_SPEEDUP

    def _unsummed(self, node: int, lap: range) -> Bytes:
        if node in self._shared:
            return self._shared[node].content()
        return self._rings[node][self._done - lap.start :]

    def _sum(self, copies: list[Bytes], stop: int) -> Summation | None:
        """It may run on a thread, even after `end`, so it changes no attribute."""
        if self._outcome or self._ended:
            return None
        summation = self._summation or Summation(self.assignment, self._buffers)
        summation.add(copies, stop)
        return summation

    def _summed_on_thread(self, stop: int, future: workers.Job[Summation | None]) -> None:
        self.summing = False
        if self._ended:
            future.exception()  # Mark any error as retrieved.
        else:
            self._summed(stop, future.result)
            self._reduce()

    def _summed(self, stop: int, result_of_sum: Callable[[], Summation | None]) -> None:
        try:
            self._summation = result_of_sum()
            if self._summation and stop == self.size:
                self._outcome = self._summation.result()
        except NonFiniteError as error:
            self._outcome, self._summation = non_finite(self.assignment, error), None
        except MemoryError:
            self._out_of_memory, self._summation = True, None
            self._report(no_memory(self.assignment))
            return
        for ring in self._shared.values():
            ring.skip(stop - self._done)
        self._done = stop
        self._shard_end = self._next_shard_end()
        self._result_grew.set()
        self._result_grew.clear()
        self._report_if_certain()

    def _report_if_certain(self) -> None:
        if self._outcome and self._done == self.size and not self.unconfirmed:
            self._report(self._outcome)
