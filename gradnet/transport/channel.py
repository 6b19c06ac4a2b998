"""The control channel: messages on a WebSocket, the same at both ends.

A message is one binary frame. A long one is sent in pieces, which on a slow link count as signs of
life. A piece starts with 0xc1, which msgpack never uses, and then 1 if it is the last or else 0.

A damaged message or frame ends the channel, with a close code that tells the other end why.
"""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Callable

from aiohttp import (
    ClientError,
    ClientWebSocketResponse,
    WebSocketError,
    WSCloseCode,
    WSMsgType,
    web,
)

from gradnet.errors import ProtocolError
from gradnet.protocol.messages import Commit, Message, Welcome
from gradnet.protocol.wire import DamagedError, Decoder, Encoder
from gradnet.settings.limits import CEILING, Limits
from gradnet.transport.loop import cancel

MAX_BACKLOG_BYTES = 64 * 2**20
"""A channel is given up once this much is unsent, and more than two of the longest messages."""
CLOSE_SECONDS = 1.0

_PIECE_BYTES = 32 * 1024
"""A link must carry this much within `heartbeat_timeout`, or it looks dead."""

_MORE, _LAST = b"\xc1\x00", b"\xc1\x01"
# The first is ours. aiohttp closes with the others when it can't parse a frame.
_DAMAGE_CODES = (WSCloseCode.INVALID_TEXT, WSCloseCode.PROTOCOL_ERROR, WSCloseCode.MESSAGE_TOO_BIG)


class Channel:
    def __init__(
        self, socket: web.WebSocketResponse | ClientWebSocketResponse, limits: Limits = CEILING
    ) -> None:
        self.damaged = False
        """It has closed because bytes changed on the way, and not because an end has failed."""
        self._max_bytes = limits.max_message_bytes
        self._socket = socket
        self._encoder, self._decoder = Encoder(), Decoder(limits)
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._commit: Commit | None = None  # After the backlog, and not yet encoded.
        self._wake = asyncio.Event()
        self._closing = False
        self._silent_beats = 0
        self._writer = asyncio.create_task(self._write())

    @property
    def why_closed(self) -> str:
        return "a message was damaged on the way" if self.damaged else "the connection closed"

    def send(self, message: Message) -> bool:
        """Queue `message`. False means that the other end has long stopped reading."""
        if self._backlog_bytes > MAX_BACKLOG_BYTES and self._backlog_bytes > 2 * self._max_bytes:
            return False
        self._queue_commit()
        if isinstance(message, Commit):
            # A commit goes to every member at once. Encoding each copy only when it is written
            # avoids holding them all, which would cost page faults in every step.
            self._commit = message
        else:
            self._queue(message)
        self._wake.set()
        return True

    async def receive(self, on_piece: Callable[[int], object] | None = None) -> Message | None:
        """The next message, or `None` once the channel has closed. Raises `ProtocolError`."""
        begun = bytearray()
        try:
            while (frame := await self._socket.receive()).type is WSMsgType.BINARY:
                self._silent_beats = 0
                if not begun and not frame.data.startswith((_MORE, _LAST)):
                    return self._decoder.unseal(frame.data)
                if len(begun) + len(frame.data) - 2 > self._max_bytes:
                    reason = f"the message is longer than max_message_bytes, {self._max_bytes}"
                    raise ProtocolError(reason)
                begun += memoryview(frame.data)[2:]
                if not frame.data.startswith(_MORE):
                    return self._decoder.unseal(bytes(begun))
                if on_piece:
                    on_piece(len(frame.data))
        except DamagedError:
            self.damaged = True
            return None
        told = frame.type is WSMsgType.CLOSE and frame.data in _DAMAGE_CODES
        garbled = frame.type is WSMsgType.TEXT or isinstance(frame.data, WebSocketError)
        self.damaged = told or garbled
        return None

    def beat(self, welcome: Welcome, heard: bool = False) -> str | None:
        """Call it once per heartbeat interval. Returns a reason once the other end seems gone.

        Silence is counted in beats and not in seconds, so that a freeze of this process is not
        blamed on the other end. `heard` says that bytes have come on a stream.
        """
        self._silent_beats = 0 if heard else self._silent_beats + 1
        if self._silent_beats > math.ceil(welcome.heartbeat_timeout / welcome.heartbeat_interval):
            return f"it was silent for {welcome.heartbeat_timeout:g} s"
        return None

    async def close(self, wait: bool = True) -> None:
        """Send what is queued and close. Gives up after `CLOSE_SECONDS`, or now if not `wait`."""
        self._closing = True
        self._wake.set()
        try:
            await asyncio.wait([self._writer], timeout=CLOSE_SECONDS if wait else 0.01)
        finally:
            await cancel(self._writer)

    def _queue(self, message: Message) -> None:
        data = self._encoder.seal(message)
        for frame in [data] if len(data) <= _PIECE_BYTES else _pieces(data):
            self._backlog.append(frame)
            self._backlog_bytes += len(frame)

    def _queue_commit(self) -> None:
        commit, self._commit = self._commit, None
        if commit:
            self._queue(commit)

    async def _write(self) -> None:
        with contextlib.suppress(OSError, ClientError):  # `receive` reports the loss.
            while self._backlog or self._commit or not self._closing:
                self._queue_commit()
                if self._backlog:
                    self._backlog_bytes -= len(self._backlog[0])
                    await self._socket.send_bytes(self._backlog.popleft())
                else:
                    self._wake.clear()
                    await self._wake.wait()
            await self._socket.close(code=_DAMAGE_CODES[0] if self.damaged else WSCloseCode.OK)


def too_slow(heartbeat_timeout: float) -> str:
    """The likely cause when a connection opens, and a long message then fails to get through."""
    return (
        f"unless the coordinator is failing, the link is slower than the "
        f"{_PIECE_BYTES / heartbeat_timeout / 1000:.1f} KB/s that its "
        f"heartbeat_timeout={heartbeat_timeout:g} needs; raise that"
    )


def _pieces(data: bytes) -> list[bytes]:
    view, starts = memoryview(data), range(0, len(data), _PIECE_BYTES)
    return [(_LAST if at == starts[-1] else _MORE) + view[at : at + _PIECE_BYTES] for at in starts]
