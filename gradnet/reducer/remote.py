"""Hosts a reducer away from the coordinator: in a listening peer, or in a dedicated process."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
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
from gradnet.transport.requests import Requests
from gradnet.transport.responses import http_error
from gradnet.transport.serving import RequestHandler, serve_stream
from gradnet.transport.stream import STREAM_ERRORS, HeaderKind, Stream, StreamHeader

_REPORTS_PER_TIMEOUT = 5

RunTask = Callable[[str, Coroutine[Any, Any, None] | None], None]


class RemoteReducer:
    """`tell` sends a message to the coordinator, and `run` is `NamedTasks.run`."""

    def __init__(
        self, requests: Requests, tell: Callable[[m.FromReducer], object], run: RunTask
    ) -> None:
        self.shares_reduced = 0
        self._requests = requests
        self._tell = tell
        self._run = run
        self._reducer = Reducer(self._report)
        self._welcome: m.Welcome | None = None
        self._tickets = m.ValidTickets((), 0)
        self._callers: dict[asyncio.Task[Any], int] = {}  # By the task that serves each stream.

    def routes(self, more: Mapping[HeaderKind, RequestHandler] | None = None) -> list[web.RouteDef]:
        """The route of this node's streams. `more` answers requests that are not for a reducer."""
        handlers = {HeaderKind.EXCHANGE: self._exchange, HeaderKind.ECHO: echo, **(more or {})}

        async def serve(request: web.Request) -> web.StreamResponse:
            caller, welcome, task = self.caller_of(request), self._welcome, asyncio.current_task()
            assert welcome
            assert task
            self._callers[task] = caller
            try:
                proof = proof_for(welcome.channel_id, caller)
                return await serve_stream(request, proof, handlers, str(caller))
            finally:
                del self._callers[task]

        return [web.get(routes.STREAM, serve, allow_head=False)]

    def use(self, welcome: m.Welcome | None) -> None:
        """Serve the control channel that got this `welcome`. With `None`, serve nobody."""
        self._end()
        self._welcome, self._tickets = welcome, m.ValidTickets((), 0)
        for task in self._callers:
            task.cancel()

    def receive(self, message: m.ToReducer) -> None:
        match message:
            case m.Assign():
                self._end()
                self._begin(message)
            case m.UploadShare(step, attempt):
                if pipeline := self._reducer.under_way(step, attempt):
                    self._run("upload share", self._upload_share(pipeline))
            case m.Unassign():
                self._end()
            case m.ValidTickets():
                self._tickets = message
                for task, caller in self._callers.items():
                    if not self._admits(caller):
                        task.cancel()

    def own_stream(self, plan: m.Plan, node: int) -> OwnStream | None:
        """The stream to the reducer `node`, if that is this one."""
        pipeline = self._reducer.under_way(plan.step, plan.attempt)
        return OwnStream(pipeline) if pipeline and pipeline.order.share.node == node else None

    def caller_of(self, request: web.Request) -> int:
        """The member behind a request. Raises an HTTP error if it is none."""
        ticket = request.headers.get(routes.TICKET_HEADER, "")
        caller = bearer_of(self._welcome.channel_id, ticket) if self._welcome else None
        if caller is None or not self._admits(caller):
            raise http_error(web.HTTPForbidden, "this request comes from no member of the run")
        return caller

    def _admits(self, caller: int) -> bool:
        return caller > self._tickets.newest or caller in self._tickets.nodes

    def _begin(self, order: m.Assign) -> None:
        share, count = order.share, len(set(order.contributors))
        rules = filter(None, (order.rule, order.rule.non_gradient))
        inside = share.start < share.stop <= len(order.framing.blocks)
        if not inside or not all(rule.fits(count) and _is_sound(rule) for rule in rules):
            raise ProtocolError("malformed Assign: its share or its rule doesn't fit")
        self._reducer.begin(order)
        if self._welcome:
            self._run("progress", self._report_progress(self._welcome.stall_timeout))

    def _end(self) -> None:
        self._run("progress", None)
        self._run("upload share", None)
        self._reducer.end()

    async def _exchange(self, stream: Stream, header: StreamHeader, caller: str) -> None:
        timeout = self._welcome.stall_timeout if self._welcome else 0.0
        await self._reducer.exchange(stream, header, int(caller), timeout)

    def _report(self, report: m.FromReducer) -> None:
        self.shares_reduced += isinstance(report, m.ShareReduced)
        # `ShareReduced` implies these. Sending them would cost n² messages a step.
        if not isinstance(report, m.UploadComplete):
            self._tell(report)

    async def _report_progress(self, stall_timeout: float) -> None:
        interval = stall_timeout / _REPORTS_PER_TIMEOUT
        while True:
            await asyncio.sleep(interval)
            self._reducer.report_progress(interval)  # No more, even if this process stood still.

    async def _upload_share(self, pipeline: Pipeline) -> None:
        order = pipeline.order
        try:
            await self._requests.upload_share(order.step, order.attempt, pipeline.shards())
        except STREAM_ERRORS as error:
            reason = f"its share can't be sent to the coordinator: {cause_of(error)}"
            self._tell(m.ShareFailed(order.step, order.attempt, (), reason))


def _is_sound(rule: Rule) -> bool:
    """Whether its numbers are such as a coordinator makes. NaN fails each comparison."""
    fractions = all(0 <= number <= 1 for number in (*rule.factors, *rule.scales))
    return fractions and rule.divisor > 0 and 2.0**-32 < rule.gain < 2.0**32
