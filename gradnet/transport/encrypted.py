"""A stream's TLS, carried on outside the event loop's transport so that threads can do the work.

The loop makes the handshake, and checks certificates as for any connection. The stream then goes
on with the same `ssl.SSLObject` over a plain transport. The other end sees no difference.
"""

import asyncio
import contextlib
import ssl
from collections.abc import Sequence

import numpy as np

from gradnet.transport.stream import NOWHERE, OnRead, Piece, Stream
from gradnet.transport.tls import Session
from gradnet.transport.workers import LARGE_BYTES, is_large, offload

_RECORD_BYTES = 16 * 1024


class EncryptedStream(Stream):
    """The plain text of `session`, whose records travel on `carrier`."""

    def __init__(self, carrier: Stream, session: Session) -> None:
        self._carrier = carrier
        self._tls, self._incoming, self._outgoing = session
        self._turn = asyncio.Lock()  # Two threads must never use one session at once.
        self._records = np.empty(4 * LARGE_BYTES, np.uint8).data
        self._fresh = 0  # So many bytes of `_records` have yet to go to `_incoming`.
        self._encrypting = False

    @property
    def closed(self) -> bool:
        return self._carrier.closed

    async def read_into(self, view: memoryview) -> int:
        filled = 0

        def on_read(count: int) -> memoryview:
            nonlocal filled
            filled = count
            return NOWHERE

        with contextlib.suppress(ConnectionResetError):
            await self.read_on(view, on_read)
        return filled

    async def read_on(self, view: memoryview, on_read: OnRead) -> None:
        def on_records(count: int) -> memoryview:
            nonlocal view
            self._fresh = count
            while view and not (self._turn.locked() or is_large(self._backlog(view))):
                if not (count := self._decrypt(view)):
                    return self._records
                view = on_read(count)
            return NOWHERE

        try:
            while view:
                async with self._turn:
                    count = await offload(self._backlog(view), self._decrypt, view)
                if count:
                    view = on_read(count)
                else:
                    await self._carrier.read_on(self._records, on_records)
        finally:
            del view  # An error's traceback may end up in a cycle, which would keep its memory.

    async def write(self, *pieces: Piece) -> None:
        self._encrypting = True
        try:
            async with self._turn:
                records = await offload(sum(map(len, pieces)), self._encrypt, pieces)
        except BaseException:  # Any record after a lost one would be taken for a forgery.
            self.abort()
            raise
        finally:
            self._encrypting = False
        await self._carrier.write(records)

    def release_caller_memory(self) -> None:
        if self._encrypting:
            self.abort()
        else:  # The records are a copy, but a frozen reader must not keep that for ever.
            self._carrier.release_caller_memory()

    def set_idle(self) -> None:
        self._carrier.set_idle()

    def abort(self) -> None:
        self._carrier.abort()

    def _backlog(self, view: memoryview) -> int:
        """About how many bytes `_decrypt` would give."""
        return min(len(view), self._fresh + self._incoming.pending)

    def _decrypt(self, view: memoryview) -> int:
        """Fill `view` as far as whole records have come. Raises `OSError`."""
        if self._fresh:
            self._incoming.write(self._records[: self._fresh])
            self._fresh = 0
        filled, size, tls = 0, len(view), self._tls
        try:
            while filled < size and (self._incoming.pending or tls.pending()):
                count: int = tls.read(size - filled, view[filled:])  # type: ignore[assignment]
                if not count:
                    raise ConnectionResetError("the connection closed")
                filled += count
        except ssl.SSLWantReadError:
            pass
        return filled

    def _encrypt(self, pieces: Sequence[Piece]) -> bytes:
        """Small pieces are joined, as each call makes records of its own."""
        if len(pieces) > 1 and sum(map(len, pieces)) < 4 * _RECORD_BYTES * len(pieces):
            pieces = [b"".join(pieces)]
        for piece in filter(None, pieces):
            self._tls.write(piece)
        return self._outgoing.read()
