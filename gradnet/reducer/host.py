"""A reducer as any node hosts it: the share under way, and the streams that serve it."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial

from xxhash import xxh3_64

from gradnet.protocol import events
from gradnet.protocol.planning.probing import MAX_ECHO_SECONDS
from gradnet.protocol.traffic import Assign
from gradnet.reducer.pipeline import Pipeline
from gradnet.tensors.buffers import BufferPool
from gradnet.transport.loop import together
from gradnet.transport.serving import RequestRefusedError
from gradnet.transport.source import Source
from gradnet.transport.stream import CHECKSUM_BYTES, PIECE_BYTES, Chunks, Header, Stream


class Reducer:
    """It knows a contributor by a `key`, which its home vouches for."""

    def __init__(self, report: Callable[[Assign, events.AttemptEvent], None]) -> None:
        self.pipeline: Pipeline | None = None
        self.stall_timeout = 0.0
        """For how many seconds a request may wait for its order, which its plan has outrun."""
        self._report = report
        self._order: Assign | None = None
        self._buffers = BufferPool(), BufferPool()  # For results, and for uploads.
        self._begun = asyncio.Event()
        # Each contributor that has opened its stream, with the way to cut that while it lasts.
        self._streams: dict[str, Callable[[], None] | None] = {}

    @property
    def nbytes(self) -> int:
        return self.pipeline.nbytes if self.pipeline else 0

    def starved(self) -> set[str]:
        return self.pipeline.starved() if self.pipeline else set()

    def under_way(self, step: int, attempt: int) -> Pipeline | None:
        order = self.pipeline.order if self.pipeline else None
        return self.pipeline if order and (order.step, order.attempt) == (step, attempt) else None

    def is_current(self, order: Assign) -> bool:
        return order is self._order

    def begin(self, order: Assign) -> None:
        self.end()
        self._order = order
        try:
            self.pipeline = Pipeline(order, partial(self._report, order), *self._buffers)
        except MemoryError:
            self._report(order, events.NoMemory())
        self._begun.set()
        self._begun.clear()

    def end(self) -> None:
        if self.pipeline:
            self.pipeline.end()
        for cut in filter(None, self._streams.values()):
            cut()
        self.pipeline, self._order, self._streams = None, None, {}

    async def exchange(self, stream: Stream, header: Header, key: str) -> None:
        """Answer a contributor's `EXCHANGE`."""
        _, step, attempt = header
        async with asyncio.timeout(self.stall_timeout):
            while not ((pipeline := self.under_way(step, attempt)) or stream.closed):
                await self._begun.wait()
        streams, sent = self._streams, 0
        if not pipeline or stream.closed or key not in pipeline.received or key in streams:
            raise RequestRefusedError

        async def download() -> None:
            nonlocal sent
            async for (shard,) in pipeline.shards():
                sent += len(shard)
                await stream.write(shard)

        def cut() -> None:
            # On a busy node the commit can overtake this task. Its stream is still good.
            (stream.release_caller_memory if sent == pipeline.size else stream.abort)()

        streams[key] = cut
        try:
            await together(self._take_upload(pipeline, key, stream), download())
        finally:
            streams[key] = None

    async def _take_upload(self, pipeline: Pipeline, key: str, source: Source) -> None:
        """Raises `OSError` if it breaks, having reported that."""
        order, ours, theirs = pipeline.order, xxh3_64(), bytearray(CHECKSUM_BYTES)
        room, missing = memoryview(b""), pipeline.size + CHECKSUM_BYTES

        def took(count: int) -> memoryview:
            nonlocal room, missing
            missing -= count
            if missing >= CHECKSUM_BYTES:
                ours.update(room[:count])
                self._report(order, events.Uploading(key, count))
                pipeline.filled(key, count)
            if missing > CHECKSUM_BYTES:
                room = pipeline.room_now(key)
            else:
                room = memoryview(theirs)[CHECKSUM_BYTES - missing :]
            return room

        try:
            while missing:
                room = await pipeline.room(key)
                await source.read_on(room, took)
        except BaseException:
            self._report(order, events.Broke(key, f"it ended {missing} bytes short"))
            raise
        finally:
            del room  # An error's traceback may end up in a cycle, which would keep its memory.
        if ours.digest() == theirs:
            self._report(order, events.Uploaded(key))
            pipeline.confirm(key)
        else:
            self._report(order, events.Broke(key, "it was damaged on the way"))


class OwnStream(Source):
    """The stream between a peer and the reducer that it hosts."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._read = 0
        self._unfed: deque[memoryview] = deque()

    async def send(self, chunks: Chunks) -> None:
        pipeline, key = self._pipeline, str(self._pipeline.order.share.node)
        async for pieces in chunks:
            self._unfed += pieces
            while self._unfed:
                room = await pipeline.room(key)
                piece = self._unfed.popleft()
                if len(piece) > len(room):
                    self._unfed.appendleft(piece[len(room) :])
                count = min(len(piece), len(room))
                room[:count] = piece[:count]
                pipeline.filled(key, count)
        pipeline.confirm(key)

    async def read_into(self, view: memoryview) -> int:
        shard = (await self._pipeline.result(self._read))[: len(view)]
        view[: len(shard)] = shard
        self._read += len(shard)
        return len(shard)

    def release_caller_memory(self) -> None:
        self._unfed = deque(memoryview(bytes(piece)) for piece in self._unfed)


async def echo(stream: Stream, header: Header, key: str) -> None:
    """Answer an `ECHO`."""
    view = memoryview(bytearray(PIECE_BYTES))
    async with asyncio.timeout(2 * MAX_ECHO_SECONDS):
        while count := await stream.read_into(view):
            await stream.write(view[:count])
