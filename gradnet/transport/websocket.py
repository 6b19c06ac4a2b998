"""A stream inside a WebSocket, for a proxy that passes no other upgrade.

The stream's bytes are those of the binary messages, however they are cut.
"""

import asyncio
import contextlib
import time

from aiohttp import ClientWebSocketResponse, WSMsgType, web

from gradnet.transport import routes, sockets
from gradnet.transport.client import Client
from gradnet.transport.failures import NETWORK_ERRORS
from gradnet.transport.stream import PIECE_BYTES, Stream

_MAX_MESSAGE_BYTES = 2 * PIECE_BYTES

_closing: set[asyncio.Task[None]] = set()  # The event loop keeps no reference to a task.


class _WebSocketStream(Stream):
    def __init__(self, socket: web.WebSocketResponse | ClientWebSocketResponse) -> None:
        self._socket = socket
        self._unread = memoryview(b"")

    async def read_into(self, view: memoryview) -> int:
        try:
            while not self._unread:
                message = await self._socket.receive()
                if message.type is not WSMsgType.BINARY:
                    return 0
                self._unread = memoryview(message.data)
            piece, self._unread = self._unread[: len(view)], self._unread[len(view) :]
            view[: len(piece)] = piece
            return len(piece)
        finally:
            del view  # aiohttp's errors end up in cycles, which would keep its memory.

    async def write(self, *pieces: bytes | memoryview) -> None:
        data = b"".join(pieces)  # A copy, so that no socket holds on to a caller's arrays.
        for start in range(0, len(data), PIECE_BYTES):
            await self._socket.send_bytes(data[start : start + PIECE_BYTES])
        if self.closed:
            raise ConnectionResetError("the connection closed")


class AcceptedWebSocket(_WebSocketStream):
    """The answering end. The request's handler prepares `response` first, and returns it last."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.response = web.WebSocketResponse(compress=False, max_msg_size=_MAX_MESSAGE_BYTES)
        super().__init__(self.response)
        self._transport = transport

    @property
    def closed(self) -> bool:
        return self._transport.is_closing()

    def abort(self) -> None:
        sockets.abort(self._transport)


class _DialledWebSocket(_WebSocketStream):
    @property
    def closed(self) -> bool:
        return self._socket.closed or self._socket.get_extra_info("socket") is None

    def abort(self) -> None:
        sockets.discard_on_close(self._socket.get_extra_info("socket"))
        _closing.add(task := asyncio.create_task(self._close()))
        task.add_done_callback(_closing.discard)

    async def _close(self) -> None:
        with contextlib.suppress(*NETWORK_ERRORS):
            async with asyncio.timeout(0):  # When cancelled, `close` hangs up without an answer.
                await self._socket.close()


async def dial_websocket(client: Client, headers: dict[str, str]) -> Stream:
    """Dial the coordinator, through any proxy."""
    url, options = client.config.coordinator + routes.STREAM, client.options(headers)
    began = time.perf_counter()
    socket = await client.session.ws_connect(url, max_msg_size=_MAX_MESSAGE_BYTES, **options)
    sockets.tune(socket.get_extra_info("socket"))
    stream = _DialledWebSocket(socket)
    stream.round_trip = (time.perf_counter() - began) / 2  # One for TCP, one for the upgrade.
    return stream
