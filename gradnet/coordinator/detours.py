"""The coordinator's part in streams between nodes of which the first can't dial the second."""

import asyncio
import itertools
from collections.abc import Callable
from typing import NamedTuple

from gradnet.protocol.actions import Send
from gradnet.protocol.messages import Call
from gradnet.protocol.planning.routes import NodeRecord, Routes
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.loop import together
from gradnet.transport.serving import RequestRefusedError
from gradnet.transport.stream import PIECE_BYTES, Stream


class _Relay(NamedTuple):
    callee: NodeRecord
    answer: "asyncio.Future[Stream]"
    over: asyncio.Event


class Detours:
    """Has a node dial in reverse, or relays. A called node has `timeout` seconds to answer."""

    def __init__(self, routes: Routes, send: Callable[[Send], None], timeout: float) -> None:
        self._routes = routes
        self._send = send
        self._timeout = timeout
        self._numbers = itertools.count(1)
        self._relays: dict[int, _Relay] = {}

    async def call_back(self, stream: Stream, header: StreamHeader, channel_id: str) -> None:
        """Answer a `CALL_BACK`."""
        caller, callee = self._ends(header, channel_id)
        if not (caller.contact.address and 0 < header.second < 2**63):
            raise RequestRefusedError
        route = self._routes.issue_route(callee, caller, ("direct",))
        self._send(Send(callee.channel_id, Call(header.second, caller.number, route)))
        await stream.write(StreamHeader(HeaderKind.DONE).pack())

    async def relay(self, stream: Stream, header: StreamHeader, channel_id: str) -> None:
        """Answer a `RELAY`, and pass the bytes on until either stream ends."""
        (caller, callee), number = self._ends(header, channel_id), next(self._numbers)
        answer = asyncio.get_running_loop().create_future()
        relay = self._relays[number] = _Relay(callee, answer, asyncio.Event())
        try:
            self._send(Send(callee.channel_id, Call(number, caller.number)))
            async with asyncio.timeout(self._timeout):
                other = await answer
            await stream.write(StreamHeader(HeaderKind.DONE).pack())
            await together(_pass_on(stream, other), _pass_on(other, stream))
        finally:
            del self._relays[number]
            relay.over.set()

    async def called(self, stream: Stream, header: StreamHeader, channel_id: str) -> None:
        """Answer a `CALLED`. The caller's task moves the bytes."""
        relay = self._relays.get(header.first)
        if not relay or relay.callee.channel_id != channel_id or relay.answer.done():
            raise RequestRefusedError
        relay.answer.set_result(stream)
        await relay.over.wait()
        raise ConnectionResetError("the relayed stream has ended")

    def _ends(self, header: StreamHeader, channel_id: str) -> tuple[NodeRecord, NodeRecord]:
        """A node may call only those for which it has a ticket."""
        caller = self._routes.by_channel.get(channel_id)
        callee = self._routes.listeners.get(header.first)
        if not (caller and callee and caller.number in callee.diallers):
            raise RequestRefusedError
        return caller, callee


async def _pass_on(source: Stream, sink: Stream) -> None:
    view = memoryview(bytearray(PIECE_BYTES))
    while count := await source.read_into(view):
        await sink.write(view[:count])
    raise ConnectionResetError("the connection closed")
