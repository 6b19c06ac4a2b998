"""The coordinator's end of all streams: who may open one, and which part answers each request."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from aiohttp import web

from gradnet.coordinator.collector import Collector
from gradnet.coordinator.detours import Detours
from gradnet.coordinator.recall import Recaller
from gradnet.coordinator.state_transfer import Relay
from gradnet.coordinator.summons import Summons
from gradnet.protocol.actions import Send
from gradnet.protocol.coordinator.members import MemberRecord
from gradnet.protocol.coordinator.state import CoordinatorState
from gradnet.protocol.history import History
from gradnet.protocol.messages import Commit
from gradnet.protocol.wire import Encoder
from gradnet.reducer.host import Reducer, echo
from gradnet.settings.timing import stall_timeout
from gradnet.transport import routes
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.responses import cut, http_error
from gradnet.transport.serving import Handlers, RequestRefusedError, serve_stream
from gradnet.transport.stream import Chunks, Stream

_WRITE_BYTES = 2**20


class Streams:
    """Serves the coordinator's streams. Handlers know the dialler by its `channel_id`."""

    def __init__(
        self,
        state: CoordinatorState,
        reducer: Reducer,
        collector: Collector,
        relay: Relay,
        send: Callable[[Send], None],
    ) -> None:
        summons, run = Summons(send), state.run
        detours = Detours(run.planner.routes, send, summons, run.config.heartbeat_timeout)
        self._recaller = Recaller(summons)
        self._state = state
        self._reducer = reducer
        self._open: dict[int, tuple[str, web.Request]] = {}  # By `id`, with each one's dialler.
        self._handlers: Handlers[str] = {
            HeaderKind.ECHO: echo,
            HeaderKind.EXCHANGE: self._exchange,
            HeaderKind.SHARE: collector.take_share,
            HeaderKind.RESULTS: self._results,
            HeaderKind.KEPT: summons.take,
            HeaderKind.GIVE_STATE: relay.give,
            HeaderKind.TAKE_STATE: relay.take,
            HeaderKind.CALL_BACK: detours.call_back,
            HeaderKind.RELAY: detours.relay,
            HeaderKind.CALLED: summons.take,
        }

    async def serve(self, request: web.Request) -> web.StreamResponse:
        channel_id = request.headers.get(routes.CHANNEL_HEADER, "")
        if channel_id not in self._state.run.planner.routes.by_channel:
            raise http_error(web.HTTPForbidden, "this request comes from no member of the run")
        self._open[id(request)] = channel_id, request
        try:
            return await serve_stream(request, routes.COORDINATOR_PROOF, self._handlers, channel_id)
        finally:
            del self._open[id(request)]

    def cut_all_of(self, channel_id: str) -> None:
        for dialler, request in self._open.values():
            if dialler == channel_id:
                cut(request)

    async def _exchange(self, stream: Stream, header: StreamHeader, channel_id: str) -> None:
        node, timeout = self._member(channel_id).node, stall_timeout(self._state.run.config)
        await self._reducer.exchange(stream, header, node.number, timeout)

    async def _results(self, stream: Stream, header: StreamHeader, channel_id: str) -> None:
        """Send retained results to a peer that is behind."""
        self._member(channel_id)
        run, encoder = self._state.run, Encoder()
        history = run.steps.history

        async def send(commit: Commit, pieces: Chunks) -> None:
            encoded = encoder.seal(replace(commit, data=None))
            await stream.write(StreamHeader(HeaderKind.RESULT, len(encoded)).pack(), encoded)
            await stream.send(pieces)

        for step in range(header.first, header.second + 1):
            if not (commit := history.commit(step)) or not (commit.kept or history.get(step)):
                break
            if not commit.kept:
                await send(commit, _held(history, commit))
                continue
            async with self._recaller.source(run, commit, channel_id) as source:
                if not source:
                    break
                await send(commit, source.chunks(commit.nbytes, run.config.heartbeat_timeout))
        await stream.write(StreamHeader(HeaderKind.DONE).pack())

    def _member(self, channel_id: str) -> MemberRecord:
        """The peer that has dialled. A dedicated reducer is refused."""
        if not (member := self._state.run.members.by_channel.get(channel_id)):
            raise RequestRefusedError
        return member


async def _held(history: History, commit: Commit) -> Chunks:
    for start in range(0, commit.nbytes, _WRITE_BYTES):
        if (piece := _piece(history, commit.step, start)) is None:
            raise ConnectionAbortedError(f"the result of step {commit.step} is no longer held")
        yield [memoryview(piece)]
        await asyncio.sleep(0)


def _piece(history: History, step: int, start: int) -> bytes | None:
    """Looked up and copied each time, so that a slow reader keeps no dropped result in memory."""
    delivery = history.get(step)
    return bytes(memoryview(delivery.payload)[start : start + _WRITE_BYTES]) if delivery else None
