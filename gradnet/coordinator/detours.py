"""The coordinator's part in streams between nodes of which the first can't dial the second."""

from collections.abc import Callable
from functools import partial

from gradnet.coordinator.summons import Summons
from gradnet.protocol.actions import Send
from gradnet.protocol.messages import Call
from gradnet.protocol.planning.routes import NodeRecord, Routes
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.loop import together
from gradnet.transport.serving import RequestRefusedError
from gradnet.transport.stream import Stream


class Detours:
    """Has a node dial in reverse, or relays. A called node has `timeout` seconds to answer."""

    def __init__(
        self, routes: Routes, send: Callable[[Send], None], summons: Summons, timeout: float
    ) -> None:
        self._routes = routes
        self._send = send
        self._summons = summons
        self._timeout = timeout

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
        caller, callee = self._ends(header, channel_id)
        call = partial(Call, caller=caller.number)
        async with self._summons.ask(callee.channel_id, call, self._timeout) as answer:
            if not answer:
                raise TimeoutError
            await stream.write(StreamHeader(HeaderKind.DONE).pack())
            await together(stream.send(answer.stream.chunks()), answer.stream.send(stream.chunks()))

    def _ends(self, header: StreamHeader, channel_id: str) -> tuple[NodeRecord, NodeRecord]:
        """A node may call only those for which it has a ticket."""
        caller = self._routes.by_channel.get(channel_id)
        callee = self._routes.listeners.get(header.first)
        if not (caller and callee and caller.number in callee.diallers):
            raise RequestRefusedError
        return caller, callee
