"""A connection that has left HTTP behind, and reads straight into the memory that wants the bytes.

aiohttp copies each byte of a body twice more, which docs/performance.md shows the cost of.
A pipe begins as an HTTP upgrade on the node's one port. Then it carries one request
after another: a `HEADER`, and raw bytes both ways at once.
"""

import asyncio
import struct
from collections.abc import AsyncIterator
from typing import cast

from aiohttp import web

from gradnet.transport import routes, sockets
from gradnet.transport.responses import http_error
from gradnet.transport.source import Source, Took

HEADER = struct.Struct("!QQ")
"""The step and the attempt. Two zeros ask for an echo, until the caller hangs up."""

_PROTOCOL = "gradnet-pipe"
_NOWHERE = memoryview(b"")


class Pipe(asyncio.BufferedProtocol, Source):
    """One task may read while another writes. Writing to a closed pipe raises `OSError`."""

    def __init__(self, before: asyncio.BaseProtocol | None = None) -> None:
        self.closed = False
        self.round_trip = 0.0
        """The seconds that its upgrade took."""
        self._loop = asyncio.get_running_loop()
        self._before = before  # It still has to hear of the end.
        self._wanted = _NOWHERE  # What is left of the reader's memory.
        self._took: Took | None = None
        self._spare = memoryview(bytearray(1024))
        self._early = bytearray()  # What came while nobody was reading.
        self._reader: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()

    @property
    def far_host(self) -> str:
        return str(self._far_end[0])

    async def read_into(self, view: memoryview) -> int:
        if count := min(len(self._early), len(view)):
            view[:count] = self._early[:count]
            del self._early[:count]
            return count
        return 0 if self.closed else len(view) - len(await self._read(view, None))

    async def read_on(self, view: memoryview, took: Took) -> None:
        """Calls `took` from the event loop's callback, which spares waking a task for each read."""
        try:
            while view and self._early:
                view = took(await self.read_into(view))
            if view and (self.closed or await self._read(view, took)):
                raise ConnectionResetError("the connection closed")
        finally:
            del view

    async def _read(self, view: memoryview, took: Took | None) -> memoryview:
        """Returns the memory that is still wanting."""
        self._wanted, self._took = view, took
        self._reader = self._loop.create_future()
        self._transport.resume_reading()
        try:
            await self._reader
            return self._wanted
        finally:
            self._wanted, self._took, self._reader = _NOWHERE, None, None
            del view

    async def read_exactly(self, count: int) -> bytes | None:
        view, filled = memoryview(bytearray(count)), 0
        while filled < count and (more := await self.read_into(view[filled:])):
            filled += more
        return bytes(view) if filled == count else None

    async def write(self, *pieces: bytes | memoryview) -> None:
        """Returns once the kernel has them all, perhaps without letting other tasks run."""
        if not self._transport.is_closing():
            # Python 3.12 and 3.13 have releases that never finish with an empty last piece, and
            # some whose `writelines` forgets to pause. Setting the limit again makes up for that.
            self._transport.writelines([piece for piece in pieces if piece])
            if self._writable.is_set() and self._transport.get_write_buffer_size():
                self._transport.set_write_buffer_limits(self._write_limit)
            await self._writable.wait()
        if self._transport.is_closing():
            raise ConnectionResetError("the connection closed")

    async def send(self, chunks: AsyncIterator[list[memoryview]]) -> None:
        async for pieces in chunks:
            await self.write(*pieces)

    def let_go(self) -> None:
        """The memory that is being written may change from now on. Rather break than send that."""
        if not self.closed and self._transport.get_write_buffer_size():
            self.abort()

    def rest(self) -> None:
        """Between requests: notice it if the other end hangs up."""
        if not self.closed:
            self._transport.resume_reading()

    def abort(self) -> None:
        """Close, and drop what is unsent: the link has better things to carry."""
        if not self._transport.is_closing():
            sockets.discard_on_close(self._transport.get_extra_info("socket"))
        self._transport.abort()

    # For the event loop

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._far_end = transport.get_extra_info("peername") or ("",)
        # TLS transports pause at their limit, and others above it: either way at one unsent byte.
        self._write_limit = 1 if transport.get_extra_info("ssl_object") else 0
        self._transport.set_write_buffer_limits(self._write_limit)
        sockets.tune(transport.get_extra_info("socket"))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._wanted or self._spare

    def buffer_updated(self, nbytes: int) -> None:
        if not self._wanted:
            self._early += self._spare[:nbytes]
        elif self._took and self._reader and not self._reader.done():
            try:
                self._wanted = self._took(nbytes)
            except Exception as error:
                self._wanted = _NOWHERE
                self._wake(error)
            if not self._wanted:
                self._wake()
        else:
            self._wanted = self._wanted[nbytes:]
            self._wake()
        if not self._wanted:
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self._wake()
        self._writable.set()
        if self._before:
            self._before.connection_lost(exc)

    def _wake(self, error: Exception | None = None) -> None:
        if not self._reader or self._reader.done():
            pass
        elif error:
            self._reader.set_exception(error)
        else:
            self._reader.set_result(None)


def accept_pipe(request: web.Request, proof: str) -> Pipe:
    """Take the connection from aiohttp. Abort the pipe before the handler returns."""
    transport = request.transport
    if request.headers.get("Upgrade", "").lower() != _PROTOCOL or not transport:
        raise http_error(web.HTTPUpgradeRequired, f"this route needs Upgrade: {_PROTOCOL}")
    pipe = Pipe(transport.get_protocol())
    transport.pause_reading()
    transport.set_protocol(pipe)
    pipe.connection_made(transport)
    headers = {"Connection": "Upgrade", routes.PROOF_HEADER: proof}
    transport.write(head("HTTP/1.1 101 Switching Protocols", headers))
    return pipe


def head(first: str, headers: dict[str, str]) -> bytes:
    """Of the request for a pipe, or of its answer."""
    lines = (f"{name}: {value}" for name, value in {"Upgrade": _PROTOCOL, **headers}.items())
    return "\r\n".join((first, *lines, "", "")).encode()
