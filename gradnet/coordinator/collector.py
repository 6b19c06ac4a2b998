"""Gathers the result of a shared-out attempt, for the peers that will fetch it here."""

import asyncio
from collections.abc import Callable

from gradnet.protocol import events
from gradnet.protocol.actions import Collect
from gradnet.protocol.traffic import Share
from gradnet.reducer.host import OwnStream, Reducer
from gradnet.tensors.buffers import BufferPool
from gradnet.transport.failures import cause_of
from gradnet.transport.serving import RequestRefusedError
from gradnet.transport.stream import Header, Kind, Stream


class _Collection:
    def __init__(self, order: Collect, buffers: BufferPool) -> None:
        self.order = order
        self.wire = buffers.take(order.framing.nbytes)
        self.unclaimed = dict(order.shares)
        self.checksums: list[int] = []
        self.streams: dict[int, Stream] = {}
        self.own: asyncio.Task[None] | None = None


class Collector:
    def __init__(
        self, reducer: Reducer, report: Callable[[Collect, events.AttemptEvent], None]
    ) -> None:
        self._reducer = reducer
        self._report = report
        self._buffers = BufferPool()
        self._current: _Collection | None = None

    @property
    def nbytes(self) -> int:
        return len(self._current.wire) if self._current else 0

    def begin(self, order: Collect) -> None:
        try:
            current = self._current = _Collection(order, self._buffers)
        except MemoryError:
            self._report(order, events.NoMemory())
            return
        if (share := current.unclaimed.pop(None, None)) and (pipeline := self._reducer.pipeline):
            current.own = asyncio.create_task(self._take(current, share, OwnStream(pipeline)))

    def end(self) -> None:
        if current := self._current:
            self._current = None
            for stream in current.streams.values():
                stream.abort()

    async def take_share(self, stream: Stream, header: Header, channel_id: str) -> None:
        """Answer a `SHARE`."""
        current = self._current
        wanted = current and (current.order.step, current.order.attempt) == header[1:]
        if not (current and wanted and (share := current.unclaimed.pop(channel_id, None))):
            raise RequestRefusedError
        await self._take(current, share, stream)

    async def _take(self, current: _Collection, share: Share, source: Stream | OwnStream) -> None:
        order, framing = current.order, current.order.framing
        view = current.wire.data[framing.offsets[share.start] : framing.offsets[share.stop]]
        if isinstance(source, Stream):
            current.streams[share.node] = source
        try:
            await source.fill(view, lambda _: self._report(order, events.Collecting(share.node)))
            if isinstance(source, Stream):
                await source.write(Header(Kind.DONE).pack())
        except OSError as error:
            self._tell(current, events.Collecting(share.node, failure=cause_of(error)))
            return
        finally:
            current.streams.pop(share.node, None)
        current.checksums.append(framing.checksum(current.wire, share.blocks))
        self._tell(current, events.Collecting(share.node, done=True))
        if len(current.checksums) == len(order.shares):
            self._tell(current, events.Collected(current.wire, sum(current.checksums) % 2**64))

    def _tell(self, collection: _Collection, event: events.AttemptEvent) -> None:
        if collection is self._current:
            self._report(collection.order, event)
