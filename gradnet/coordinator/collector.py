"""Gathers the result of a sharded attempt, for peers that will fetch it here."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from gradnet.protocol.actions import OWN_REDUCER, Collect, Collected, Collecting
from gradnet.protocol.coordinator.attempts import Report
from gradnet.protocol.fields import Share
from gradnet.reducer.host import OwnStream, Reducer
from gradnet.reducer.summation import no_memory
from gradnet.tensors.buffers import BufferPool
from gradnet.tensors.stripes import ShareFraming
from gradnet.transport.failures import cause_of
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.serving import RequestRefusedError
from gradnet.transport.stream import Stream


class _Collection:
    def __init__(self, action: Collect, buffers: BufferPool) -> None:
        self.action = action
        self.wire = buffers.take(action.framing.nbytes)
        self.unclaimed = dict(action.shares)
        self.checksums: list[int] = []
        self.streams: dict[int, Stream] = {}
        self.own: asyncio.Task[None] | None = None


class Collector:
    def __init__(self, reducer: Reducer, report: Callable[[Report, Any], None]) -> None:
        self._reducer = reducer
        self._report = report
        self._buffers = BufferPool()
        self._current: _Collection | None = None

    @property
    def nbytes(self) -> int:
        return len(self._current.wire) if self._current else 0

    def begin(self, action: Collect) -> None:
        try:
            current = self._current = _Collection(action, self._buffers)
        except MemoryError:
            self._report(no_memory(action), None)
            return
        share, pipeline = current.unclaimed.pop(OWN_REDUCER, None), self._reducer.pipeline
        if share and pipeline:
            current.own = asyncio.create_task(self._take(current, share, OwnStream(pipeline)))

    def end(self) -> None:
        if current := self._current:
            self._current = None
            for stream in current.streams.values():
                stream.abort()

    async def take_share(self, stream: Stream, header: StreamHeader, channel_id: str) -> None:
        """Answer a `SHARE`."""
        current = self._current
        wanted = current and (current.action.step, current.action.attempt) == header[1:]
        if not (current and wanted and (share := current.unclaimed.pop(channel_id, None))):
            raise RequestRefusedError
        await self._take(current, share, stream)

    async def _take(self, current: _Collection, share: Share, source: Stream | OwnStream) -> None:
        action, framing = current.action, current.action.framing
        part = ShareFraming(framing, share.blocks, action.order)
        progress = partial(Collecting, action.step, action.attempt, share.node)
        if isinstance(source, Stream):
            current.streams[share.node] = source
        try:
            for start, stop in part.spans(0, part.nbytes):
                view = current.wire.data[start:stop]
                await source.fill(view, lambda _: self._tell(current, progress()))
            if isinstance(source, Stream):
                await source.write(StreamHeader(HeaderKind.DONE).pack())
        except OSError as error:
            self._tell(current, progress(failure=cause_of(error)))
            return
        finally:
            current.streams.pop(share.node, None)
        current.checksums.append(sum(framing.checksum(current.wire, run) for run in part.runs))
        self._tell(current, progress(done=True))
        if len(current.checksums) == len(action.shares):
            whole = Collected(action.step, action.attempt, sum(current.checksums) % 2**64)
            self._tell(current, whole, current.wire)

    def _tell(self, collection: _Collection, report: Report, payload: Any = None) -> None:
        if collection is self._current:
            self._report(report, payload)
