"""A reducer as any node hosts it: the share under way, and the streams that serve it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from gradnet.protocol import events
from gradnet.protocol.planning.survey import MAX_ECHO_SECONDS
from gradnet.protocol.traffic import Assign
from gradnet.reducer.pipeline import Pipeline
from gradnet.tensors.buffers import Buffers
from gradnet.transport.loop import together
from gradnet.transport.pipe import HEADER, Pipe
from gradnet.transport.source import Source
from gradnet.transport.streams import Chunks

_ECHO_BYTES = 256 * 1024


class StreamRefusedError(ConnectionError):
    """The stream has no part in the attempt under way."""


class Reducer:
    """It knows a contributor by a `key`, which its home vouches for."""

    def __init__(self, report: Callable[[Assign, events.AttemptEvent], None]) -> None:
        self.pipeline: Pipeline | None = None
        self.report = report
        self._order: Assign | None = None
        self._buffers = Buffers(), Buffers()  # For results, and for uploads.
        self._begun = asyncio.Event()
        # Each stream of the attempt that was ever opened, with the way to cut it while it lasts.
        self._streams: dict[tuple[str, str], Callable[[], None] | None] = {}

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
            self.pipeline = Pipeline(order, partial(self.report, order), *self._buffers)
        except MemoryError:
            self.report(order, events.NoMemory())
        self._begun.set()
        self._begun.clear()

    def end(self) -> None:
        if self.pipeline:
            self.pipeline.end()
        for cut in filter(None, self._streams.values()):
            cut()
        self.pipeline, self._order, self._streams = None, None, {}

    @contextlib.contextmanager
    def stream(
        self, step: int, attempt: int, key: str, cut: Callable[[], None], *kinds: str
    ) -> Iterator[Pipeline]:
        """Admit an upload, a download or both. Raises `StreamRefusedError`."""
        pipeline, streams = self.under_way(step, attempt), self._streams
        if not pipeline:
            raise StreamRefusedError(f"attempt {attempt} at step {step} is not under way")
        if key not in pipeline.received:
            raise StreamRefusedError(f"{key} is not a contributor to this attempt")
        for kind in kinds:
            if (key, kind) in streams:
                raise StreamRefusedError(f"a second {kind} by {key}; the first one stands")
        streams |= {(key, kind): cut for kind in kinds}
        try:
            yield pipeline
        finally:
            streams |= {(key, kind): None for kind in kinds}

    async def take_upload(self, pipeline: Pipeline, key: str, source: Source) -> None:
        """Raises `OSError` if it breaks, having reported that."""
        order = pipeline.order

        def took(count: int) -> memoryview:
            self.report(order, events.Uploading(key, count))
            pipeline.filled(key, count)
            return pipeline.room_now(key)

        try:
            while pipeline.received[key] < pipeline.size:
                await source.read_on(await pipeline.room(key), took)
        finally:
            missing = pipeline.size - pipeline.received[key]
            broke = events.Broke(key, f"it ended {missing} bytes short")
            self.report(order, broke if missing else events.Uploaded(key))

    async def serve(self, pipe: Pipe, key: str, patience: float) -> None:
        """Answer a member's requests on `pipe`, until it ends."""
        try:
            with contextlib.suppress(OSError):
                while header := await pipe.read_exactly(HEADER.size):
                    step, attempt = HEADER.unpack(header)
                    if not step:
                        await _echo(pipe)
                        return
                    async with asyncio.timeout(patience):  # A plan may outrun the reducer's order.
                        while not (self.under_way(step, attempt) or pipe.closed):
                            await self._begun.wait()
                    if pipe.closed:
                        return
                    await self._exchange(pipe, key, step, attempt)
        finally:
            pipe.abort()

    async def _exchange(self, pipe: Pipe, key: str, step: int, attempt: int) -> None:
        sent = 0

        async def download() -> None:
            nonlocal sent
            async for (shard,) in pipeline.shards():
                sent += len(shard)
                await pipe.write(shard)

        def cut() -> None:
            # On a busy node the commit can overtake this task. Its pipe is still good.
            (pipe.let_go if sent == pipeline.size else pipe.abort)()

        with self.stream(step, attempt, key, cut, "upload", "download") as pipeline:
            await together(self.take_upload(pipeline, key, pipe), download())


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

    async def read_into(self, view: memoryview) -> int:
        shard = (await self._pipeline.result(self._read))[: len(view)]
        view[: len(shard)] = shard
        self._read += len(shard)
        return len(shard)

    def let_go(self) -> None:
        self._unfed = deque(memoryview(bytes(piece)) for piece in self._unfed)


async def _echo(pipe: Pipe) -> None:
    view = memoryview(bytearray(_ECHO_BYTES))
    async with asyncio.timeout(2 * MAX_ECHO_SECONDS):
        while count := await pipe.read_into(view):
            await pipe.write(view[:count])
