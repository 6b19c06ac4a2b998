"""Passes a snapshot from a donor's stream to a joiner's, holding only one piece at a time."""

import asyncio
import contextlib
from collections.abc import Iterator

from gradnet.protocol.actions import OpenRelay
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.serving import RequestRefusedError
from gradnet.transport.stream import Stream


class _Transfer:
    def __init__(self, action: OpenRelay) -> None:
        self.awaited: dict[int, str] = {
            HeaderKind.GIVE_STATE: action.donor,
            HeaderKind.TAKE_STATE: action.joiner,
        }
        """The `channel_id` from which each request must come, until it has come."""
        self.streams: dict[int, Stream] = {}
        self.joiner_came = asyncio.Event()
        self.over = asyncio.Event()

    def cut(self) -> None:
        for stream in self.streams.values():
            stream.abort()
        self.awaited.clear()
        self.joiner_came.set()
        self.over.set()


class Relay:
    def __init__(self) -> None:
        self._transfers: dict[int, _Transfer] = {}

    def open(self, action: OpenRelay) -> None:
        self._transfers[action.transfer] = _Transfer(action)

    def end(self, number: int) -> None:
        if transfer := self._transfers.pop(number, None):
            transfer.cut()

    async def give(self, donor: Stream, header: StreamHeader, channel_id: str) -> None:
        """Answer a `GIVE_STATE`."""
        with self._join(donor, header, channel_id) as transfer:
            await transfer.joiner_came.wait()
            if not (joiner := transfer.streams.get(HeaderKind.TAKE_STATE)):
                raise RequestRefusedError
            await joiner.send(donor.chunks(header.second))
            transfer.over.set()
        await donor.write(StreamHeader(HeaderKind.DONE).pack())

    async def take(self, joiner: Stream, header: StreamHeader, channel_id: str) -> None:
        """Answer a `TAKE_STATE`. The donor's task writes the bytes."""
        with self._join(joiner, header, channel_id) as transfer:
            transfer.joiner_came.set()
            await transfer.over.wait()

    @contextlib.contextmanager
    def _join(self, stream: Stream, header: StreamHeader, channel_id: str) -> Iterator[_Transfer]:
        transfer = self._transfers.get(header.first)
        if not transfer or transfer.awaited.get(header.kind) != channel_id:
            raise RequestRefusedError
        del transfer.awaited[header.kind]
        transfer.streams[header.kind] = stream
        try:
            yield transfer
        except BaseException:
            transfer.cut()
            raise
        finally:
            del transfer.streams[header.kind]
