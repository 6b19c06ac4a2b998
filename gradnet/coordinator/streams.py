"""The coordinator's end of all streams: who may open one, and which part answers each request."""

import contextlib
from collections.abc import Callable

from aiohttp import web

from gradnet.coordinator.collector import Collector
from gradnet.coordinator.results import send_results
from gradnet.coordinator.state_transfer import Relay
from gradnet.protocol.coordinator.state import CoordinatorState
from gradnet.reducer.host import Reducer, echo
from gradnet.transport import routes
from gradnet.transport.responses import http_error
from gradnet.transport.serving import Handler, RequestRefusedError, serve_stream
from gradnet.transport.stream import Header, Kind, Stream

Tie = Callable[[str, web.Request], contextlib.AbstractContextManager[None]]
"""Ties a request to a link, so that the request is cut if that control channel closes."""


class Streams:
    """Handlers know their caller by the link of its control channel."""

    def __init__(
        self,
        machine: CoordinatorState,
        reducer: Reducer,
        collector: Collector,
        relay: Relay,
        tie: Tie,
    ) -> None:
        self._machine = machine
        self._reducer = reducer
        self._tie = tie
        self._handlers: dict[Kind, Handler] = {
            Kind.ECHO: echo,
            Kind.EXCHANGE: self._exchange,
            Kind.SHARE: collector.take_share,
            Kind.RESULTS: self._results,
            Kind.GIVE_STATE: relay.give,
            Kind.TAKE_STATE: relay.take,
        }

    def routes(self) -> list[web.RouteDef]:
        return [web.get(routes.STREAM, self._serve, allow_head=False)]

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        channel_id = request.headers.get(routes.CHANNEL_HEADER, "")
        if channel_id not in self._machine.run.planner.mesh.by_channel:
            raise http_error(web.HTTPForbidden, "this request comes from no member of the run")
        with self._tie(channel_id, request):
            return await serve_stream(request, routes.NO_PROOF, self._handlers, channel_id)

    async def _exchange(self, stream: Stream, header: Header, channel_id: str) -> None:
        await self._reducer.exchange(stream, header, self._member(channel_id))

    async def _results(self, stream: Stream, header: Header, channel_id: str) -> None:
        self._member(channel_id)
        await send_results(stream, header, self._machine.run.steps.history)

    def _member(self, channel_id: str) -> str:
        """The name of the peer behind a link. A dedicated reducer is refused."""
        if not (member := self._machine.run.roster.by_channel.get(channel_id)):
            raise RequestRefusedError
        return member.name
