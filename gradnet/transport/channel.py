"""The control channel: messages on a WebSocket, the same at both ends."""

import asyncio
import contextlib
from collections import deque

from aiohttp import ClientError, ClientWebSocketResponse, WebSocketError, WSMsgType, web

from gradnet.errors import ProtocolError
from gradnet.protocol.messages import Message
from gradnet.protocol.wire import Decoder, Encoder
from gradnet.transport.loop import cancel

MAX_BACKLOG_BYTES = 64 * 2**20
"""A channel whose other end has left this much unread is given up."""
CLOSE_SECONDS = 1.0


class Channel:
    def __init__(self, socket: web.WebSocketResponse | ClientWebSocketResponse) -> None:
        self._socket = socket
        self._encoder, self._decoder = Encoder(), Decoder()
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._wake = asyncio.Event()
        self._closing = False
        self._writer = asyncio.create_task(self._write())

    def send(self, message: Message) -> bool:
        """Queue `message`. False means that the other end has long stopped reading."""
        if self._backlog_bytes > MAX_BACKLOG_BYTES:
            return False
        data = self._encoder.encode(message)
        self._backlog.append(data)
        self._backlog_bytes += len(data)
        self._wake.set()
        return True

    async def receive(self) -> Message | None:
        """The next message, or `None` once the channel has closed. Raises `ProtocolError`."""
        frame = await self._socket.receive()
        if frame.type is WSMsgType.BINARY:
            return self._decoder.decode(frame.data)
        if frame.type is WSMsgType.TEXT:
            raise ProtocolError("malformed message: expected a binary frame, not text")
        if isinstance(frame.data, WebSocketError):
            raise ProtocolError(f"malformed message: {frame.data}")
        return None

    async def close(self) -> None:
        """Send what is queued and close, giving up after `CLOSE_SECONDS`."""
        self._closing = True
        self._wake.set()
        try:
            await asyncio.wait([self._writer], timeout=CLOSE_SECONDS)
        finally:
            await cancel(self._writer)

    async def _write(self) -> None:
        with contextlib.suppress(OSError, ClientError):  # `receive` reports the loss.
            while self._backlog or not self._closing:
                if self._backlog:
                    self._backlog_bytes -= len(self._backlog[0])
                    await self._socket.send_bytes(self._backlog.popleft())
                else:
                    self._wake.clear()
                    await self._wake.wait()
            await self._socket.close()
