"""The reducer that the coordinator, a listening peer and a dedicated reducer each host."""

import asyncio
from collections.abc import Callable
from functools import partial

from xxhash import xxh3_64

from gradnet.protocol import messages as m
from gradnet.protocol.planning.probing import MAX_ECHO_SECONDS
from gradnet.reducer.pipeline import Pipeline
from gradnet.reducer.summation import no_memory
from gradnet.tensors.buffers import BufferPool
from gradnet.transport.headers import StreamHeader
from gradnet.transport.loop import together
from gradnet.transport.memory_stream import MemoryStream, in_memory
from gradnet.transport.serving import RequestRefusedError
from gradnet.transport.stream import (
    CHECKSUM_BYTES,
    ByteSource,
    Chunks,
    Piece,
    Stream,
    copy_into,
    split,
)


class Reducer:
    """Reduces one share at a time, and calls `report` with each message for the coordinator.

    It judges nothing. Its host calls `report_progress` now and then, and from those reports the
    coordinator finds stalled uploads.
    """

    def __init__(self, report: Callable[[m.FromReducer], object]) -> None:
        self.pipeline: Pipeline | None = None
        self._report_to = report
        self._began_at = 0.0
        self._buffers = BufferPool(), BufferPool()  # For results, and for uploads.
        self._begun = asyncio.Event()
        # Each contributor that has opened its stream, with the way to cut that while it lasts.
        self._streams: dict[int, Callable[[], None] | None] = {}

    @property
    def nbytes(self) -> int:
        return self.pipeline.nbytes if self.pipeline else 0

    def under_way(self, step: int, attempt: int) -> Pipeline | None:
        pipeline = self.pipeline
        return pipeline if pipeline and pipeline.attempt == (step, attempt) else None

    def begin(self, assignment: m.Assign) -> None:
        self.end()
        self._began_at = asyncio.get_running_loop().time()
        try:
            self.pipeline = Pipeline(assignment, partial(self._report, assignment), *self._buffers)
        except MemoryError:
            self._report_to(no_memory(assignment))
        self._begun.set()
        self._begun.clear()

    def end(self) -> None:
        if self.pipeline:
            self.pipeline.end()
        for cut in filter(None, self._streams.values()):
            cut()
        self.pipeline, self._streams = None, {}

    def report_progress(self, seconds: float) -> None:
        """Report the uploads. The host has been awake for `seconds` since its last call."""
        if (pipeline := self.pipeline) and (awaited := pipeline.awaited()):
            received = tuple(pipeline.received.values())
            seconds = min(seconds, asyncio.get_running_loop().time() - self._began_at)
            self._report_to(m.UploadProgress(*pipeline.attempt, seconds, received, awaited))

    async def exchange(
        self, stream: Stream, header: StreamHeader, node: int, timeout: float
    ) -> None:
        """Answer the `EXCHANGE` of the contributor `node`, whose identity the host has checked.

        Its `Plan` may have outrun this reducer's `Assign`, so it waits for that for `timeout`.
        """
        _, step, attempt = header
        async with asyncio.timeout(timeout):
            while not ((pipeline := self.under_way(step, attempt)) or stream.closed):
                await self._begun.wait()
        streams, sent = self._streams, 0
        if not pipeline or stream.closed or node not in pipeline.received or node in streams:
            raise RequestRefusedError
        shared = in_memory(stream, pipeline.assignment.share.node)

        async def download() -> None:
            nonlocal sent
            async for (shard,) in pipeline.shards():
                sent += len(shard)
                await stream.write(
                    shard, pipeline.checksum if shared and sent == pipeline.size else b""
                )

        def cut() -> None:
            # On a busy node the commit can overtake this task. Its stream is still good.
            (stream.release_caller_memory if sent == pipeline.size else stream.abort)()

        streams[node] = cut
        try:
            if shared:
                await together(self._take_in_place(pipeline, node, shared), download())
            else:
                await together(self._take_upload(pipeline, node, stream), download())
        finally:
            streams[node] = None

    def _report(self, assignment: m.Assign, report: m.FromReducer) -> None:
        # By identity, as a stale report may have the step and attempt of another run.
        if self.pipeline and self.pipeline.assignment is assignment:
            self._report_to(report)

    def _confirm(self, pipeline: Pipeline, node: int) -> None:
        # If a thread is still summing, the outcome reports the last upload. Until then the
        # coordinator waits for that upload, and so it always has someone to name.
        if not (pipeline.summing and pipeline.unconfirmed == {node}):
            self._report(pipeline.assignment, m.UploadComplete(*pipeline.attempt, node))
        pipeline.confirm(node)

    async def _take_in_place(self, pipeline: Pipeline, node: int, stream: MemoryStream) -> None:
        """As `_take_upload`, but nothing is copied, and nothing can be damaged on the way."""
        report, missing = partial(self._report, pipeline.assignment), pipeline.size
        try:
            pipeline.sum_in_place(node, ring := stream.align())
            end = ring.start + pipeline.size
            while missing:
                await stream.wait_beyond(end - missing)
                count = min(end, ring.stop) - (end - missing)
                missing -= count
                pipeline.add_received(node, count)
        except BaseException:
            report(m.ShareFailed(*pipeline.attempt, (node,), f"it ended {missing} bytes short"))
            raise
        self._confirm(pipeline, node)

    async def _take_upload(self, pipeline: Pipeline, node: int, source: ByteSource) -> None:
        """Read and check one upload. If it breaks, report that and raise `OSError`."""
        report = partial(self._report, pipeline.assignment)
        ours, theirs = xxh3_64(), bytearray(CHECKSUM_BYTES)
        room, missing = memoryview(b""), pipeline.size + CHECKSUM_BYTES

        def on_read(count: int) -> memoryview:
            nonlocal room, missing
            missing -= count
            if missing >= CHECKSUM_BYTES:
                ours.update(room[:count])
                pipeline.add_received(node, count)
            if missing > CHECKSUM_BYTES:
                room = pipeline.room_now(node)
            else:
                room = memoryview(theirs)[CHECKSUM_BYTES - missing :]
            return room

        try:
            while missing:
                room = await pipeline.wait_for_room(node)
                await source.read_on(room, on_read)
        except BaseException:
            report(m.ShareFailed(*pipeline.attempt, (node,), f"it ended {missing} bytes short"))
            raise
        finally:
            del room  # An error's traceback may end up in a cycle, which would keep its memory.
        if ours.digest() == theirs:
            self._confirm(pipeline, node)
        else:
            report(m.ShareFailed(*pipeline.attempt, (node,), "it was damaged on the way"))


class OwnStream(ByteSource):
    """Stands in for a stream between a node and the reducer that it hosts."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._read = 0
        self._unsent: list[Piece] = []

    async def send(self, chunks: Chunks) -> None:
        pipeline, node = self._pipeline, self._pipeline.assignment.share.node
        async for pieces in chunks:
            self._unsent += pieces
            while self._unsent:
                room = await pipeline.wait_for_room(node)
                fitting, self._unsent = split(self._unsent, len(room))
                copy_into(fitting, room)
                count = sum(map(len, fitting))
                del fitting  # They may be the caller's memory.
                pipeline.add_received(node, count)
        pipeline.confirm(node)

    async def read_into(self, view: memoryview) -> int:
        """The share's result, and then its checksum."""
        if self._read < self._pipeline.size:
            shard = (await self._pipeline.result(self._read))[: len(view)]
        else:
            shard = memoryview(self._pipeline.checksum)[self._read - self._pipeline.size :]
        view[: len(shard)] = shard
        self._read += len(shard)
        return len(shard)

    def release_caller_memory(self) -> None:
        self._unsent = [bytes(piece) for piece in self._unsent]


async def echo(stream: Stream, header: StreamHeader, dialler: object) -> None:
    """Answer an `ECHO`."""
    async with asyncio.timeout(2 * MAX_ECHO_SECONDS):
        await stream.send(stream.chunks())
