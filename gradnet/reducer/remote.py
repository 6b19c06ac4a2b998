"""Hosts a reducer away from the coordinator: in a listening peer, or in a dedicated process."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from aiohttp import web

from gradnet.errors import ProtocolError
from gradnet.protocol import messages as m
from gradnet.protocol.planning.routes import bearer_of, proof_for
from gradnet.reducer.host import OwnStream, Reducer, echo
from gradnet.reducer.pipeline import Pipeline
from gradnet.tensors.rules import Rule
from gradnet.transport import routes
from gradnet.transport.failures import cause_of
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.named_tasks import NamedTasks
from gradnet.transport.requests import Requests
from gradnet.transport.responses import http_error, json_response
from gradnet.transport.server import Server
from gradnet.transport.serving import Handlers, serve_requests, serve_stream
from gradnet.transport.stream import STREAM_ERRORS, Stream

_REPORTS_PER_TIMEOUT = 5


class RemoteReducer:
    """A `Reducer` that serves other nodes. `tell` sends a message to the coordinator."""

    def __init__(
        self, requests: Requests, tell: Callable[[m.FromReducer], object], tasks: NamedTasks
    ) -> None:
        self.shares_reduced = 0
        self._requests = requests
        self._tell = tell
        self._tasks = tasks
        self._reducer = Reducer(self._report)
        self._welcome: m.Welcome | None = None
        self._tickets = m.ValidTickets((), 0)
        self._diallers: dict[asyncio.Task[Any], int] = {}  # By the task that serves each stream.
        self._handlers: Handlers[int] = {}

    async def listen(
        self, server: Server, stats: Callable[[], object], more: Handlers[int]
    ) -> None:
        """Start `server`, with `/stats` and the streams. `more` answers a peer's own requests."""
        self._handlers = {HeaderKind.EXCHANGE: self._exchange, HeaderKind.ECHO: echo, **more}
        handlers = {**self._handlers, HeaderKind.CALLED: self._requests.pool.take_reversed}

        async def serve_stats(request: web.Request) -> web.Response:
            return json_response(stats())

        async def serve(request: web.Request) -> web.StreamResponse:
            dialler = self._dialler_of(request)
            assert self._welcome
            with self._serving(dialler):
                proof = proof_for(self._welcome.channel_id, dialler)
                return await serve_stream(request, proof, handlers, dialler)

        monitoring = [web.get("/stats", serve_stats)]
        streams = [web.get(routes.STREAM, serve, allow_head=False)]
        await server.start({server.guard.check_monitor: monitoring, self._dialler_of: streams})

    def start(self, welcome: m.Welcome) -> None:
        """Serve the nodes that have tickets for the control channel that got this `welcome`."""
        self.stop()
        self._welcome = welcome

    def stop(self) -> None:
        """Drop the share and all streams, and serve nobody until the next `start`."""
        self._end()
        self._welcome, self._tickets = None, m.ValidTickets((), 0)
        for task in self._diallers:
            task.cancel()

    def receive(self, message: m.ToReducer) -> None:
        match message:
            case m.Assign():
                self._end()
                self._begin(message)
            case m.UploadShare(step, attempt):
                if pipeline := self._reducer.under_way(step, attempt):
                    self._tasks.run("upload share", self._upload_share(pipeline))
            case m.Unassign(step, attempt):
                if self._reducer.pipeline in (None, self._reducer.under_way(step, attempt)):
                    self._end()
            case m.Call(number, caller, route):
                self._tasks.run(f"call {caller} {number} {not route}", self._answer(message))
            case m.ValidTickets():
                self._tickets = message
                for task, dialler in self._diallers.items():
                    if not self._admits(dialler):
                        task.cancel()

    def own_stream(self, plan: m.Plan, node: int) -> OwnStream | None:
        """The stream to the reducer `node`, if that is this one."""
        pipeline = self._reducer.under_way(plan.step, plan.attempt)
        return OwnStream(pipeline) if pipeline and pipeline.assignment.share.node == node else None

    @contextlib.contextmanager
    def _serving(self, dialler: int) -> Iterator[None]:
        """The present task serves `dialler`, and is cancelled once that node's ticket is void."""
        task = asyncio.current_task()
        assert task
        self._diallers[task] = dialler
        try:
            yield
        finally:
            del self._diallers[task]

    async def _answer(self, call: m.Call) -> None:
        """If the stream can't be opened, the caller gives up in its own time."""
        with self._serving(call.caller), contextlib.suppress(*STREAM_ERRORS):
            async with self._requests.pool.answer(call) as stream:
                await serve_requests(stream, self._handlers, call.caller)

    def _dialler_of(self, request: web.Request) -> int:
        """The member behind a request. Raises an HTTP error if it is none."""
        ticket = request.headers.get(routes.TICKET_HEADER, "")
        dialler = bearer_of(self._welcome.channel_id, ticket) if self._welcome else None
        if dialler is None or not self._admits(dialler):
            raise http_error(web.HTTPForbidden, "this request comes from no member of the run")
        return dialler

    def _admits(self, dialler: int) -> bool:
        return dialler > self._tickets.newest or dialler in self._tickets.nodes

    def _begin(self, assignment: m.Assign) -> None:
        share, count = assignment.share, len(set(assignment.contributors))
        rules = filter(None, (assignment.rule, assignment.rule.non_gradient))
        inside = share.start < share.stop <= len(assignment.framing.blocks)
        if not inside or not all(rule.fits(count) and _is_sound(rule) for rule in rules):
            raise ProtocolError("malformed Assign: its share or its rule doesn't fit")
        self._reducer.begin(assignment)
        if self._welcome:
            self._tasks.run("progress", self._report_progress(self._welcome.stall_timeout))

    def _end(self) -> None:
        self._tasks.cancel("progress", "upload share")
        self._reducer.end()

    async def _exchange(self, stream: Stream, header: StreamHeader, dialler: int) -> None:
        timeout = self._welcome.stall_timeout if self._welcome else 0.0
        await self._reducer.exchange(stream, header, dialler, timeout)

    def _report(self, report: m.FromReducer) -> None:
        if isinstance(report, m.ShareReduced):
            self.shares_reduced += 1
        # `ShareReduced` implies each `UploadComplete`. Sending those would cost n² messages a step.
        if not isinstance(report, m.UploadComplete):
            self._tell(report)

    async def _report_progress(self, stall_timeout: float) -> None:
        interval = stall_timeout / _REPORTS_PER_TIMEOUT
        while True:
            await asyncio.sleep(interval)
            self._reducer.report_progress(interval)  # No more, even if this process stood still.

    async def _upload_share(self, pipeline: Pipeline) -> None:
        header = StreamHeader(HeaderKind.SHARE, *pipeline.attempt)
        try:
            await self._requests.upload(header, pipeline.shards())
        except STREAM_ERRORS as error:
            reason = f"its share can't be sent to the coordinator: {cause_of(error)}"
            self._tell(m.ShareFailed(*pipeline.attempt, (), reason))


def _is_sound(rule: Rule) -> bool:
    """Whether its numbers are such as a coordinator makes. NaN fails each comparison."""
    fractions = all(0 <= number <= 1 for number in (*rule.factors, *rule.scales))
    return fractions and rule.divisor > 0 and 2.0**-32 < rule.gain < 2.0**32
