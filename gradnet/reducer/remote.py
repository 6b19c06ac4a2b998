"""A reducer away from the coordinator, in a peer or on its own: it takes orders by message."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from aiohttp import web

from gradnet.errors import ProtocolError
from gradnet.protocol import events
from gradnet.protocol import messages as m
from gradnet.protocol.tickets import bearer_of, proof_for
from gradnet.protocol.timing import MIN_RATE
from gradnet.protocol.traffic import FromReducer, ToReducer
from gradnet.reducer.host import OwnStream, Reducer, echo
from gradnet.reducer.pipeline import Pipeline
from gradnet.tensors.rules import Rule
from gradnet.transport import routes
from gradnet.transport.failures import cause_of
from gradnet.transport.requests import Requests
from gradnet.transport.responses import http_error
from gradnet.transport.serving import Handler, serve_stream
from gradnet.transport.stream import STREAM_ERRORS, Kind

_LOOKS = 5  # A stall is counted in looks, so that time for which this process stood still isn't.

Run = Callable[[str, Coroutine[Any, Any, None] | None], None]


class RemoteReducer:
    """`run(role, work)` cancels the task in that role, and gives the role to `work`."""

    def __init__(self, requests: Requests, tell: Callable[[FromReducer], object], run: Run) -> None:
        self.shares_reduced = 0
        self._requests = requests
        self._tell = tell
        self._run = run
        self._reducer = Reducer(self._report)
        self._welcome: m.Welcome | None = None
        self._members = m.Members((), 0)
        self._callers: dict[asyncio.Task[Any], int] = {}  # By the task that serves each stream.

    def routes(self, more: Mapping[Kind, Handler] | None = None) -> list[web.RouteDef]:
        """The route of this node's streams. `more` answers requests that are not for a reducer."""
        handlers = {Kind.EXCHANGE: self._reducer.exchange, Kind.ECHO: echo, **(more or {})}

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
        """Serve this membership from now on, or none."""
        self._end()
        self._welcome, self._members = welcome, m.Members((), 0)
        self._reducer.stall_timeout = welcome.stall_timeout if welcome else 0.0
        for task in self._callers:
            task.cancel()

    def receive(self, message: ToReducer) -> None:
        match message:
            case m.Assign():
                self._end()
                self._begin(message)
            case m.UploadShare(step, attempt):
                if pipeline := self._reducer.under_way(step, attempt):
                    self._run("upload share", self._upload_share(pipeline))
            case m.Unassign():
                self._end()
            case m.Members():
                self._members = message
                for task, caller in self._callers.items():
                    if not self._admits(caller):
                        task.cancel()

    def own_stream(self, plan: m.Plan, node: int) -> OwnStream | None:
        """If `node` is this one."""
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
        return caller > self._members.newest or caller in self._members.nodes

    def _begin(self, order: m.Assign) -> None:
        share, count = order.share, len(set(order.contributors))
        rules = filter(None, (order.rule, order.rule.non_gradient))
        inside = share.start < share.stop <= len(order.framing.blocks)
        if not inside or not all(rule.fits(count) and _is_sound(rule) for rule in rules):
            raise ProtocolError("malformed Assign: its share or its rule doesn't fit")
        self._reducer.begin(order)
        if self._reducer.pipeline and self._welcome:
            self._run("watch", self._watch(self._reducer.pipeline, self._welcome.stall_timeout))

    def _end(self) -> None:
        self._run("watch", None)
        self._run("upload share", None)
        self._reducer.end()

    def _report(self, order: m.Assign, event: events.AttemptEvent) -> None:
        if isinstance(event, events.Uploading) or not self._reducer.is_current(order):
            return
        key = (order.step, order.attempt)
        match event:
            case events.Reduced(_, checksum, norms, measures):
                self.shares_reduced += 1
                self._tell(m.ShareReduced(*key, checksum, norms, measures))
            case events.NonFinite(contributors):
                self._tell(m.ShareFailed(*key, (*contributors,), None))
            case events.Broke(contributor, reason):
                self._tell(m.ShareFailed(*key, (contributor,), f"an upload broke: {reason}"))
            case events.NoMemory():
                self._tell(m.ShareFailed(*key, (), "it has no memory for its share"))

    async def _watch(self, pipeline: Pipeline, stall_timeout: float) -> None:
        """Report an upload that the share needs, and that has all but stopped."""
        order, stalls = pipeline.order, dict[str, int]()
        least = MIN_RATE * stall_timeout / _LOOKS * pipeline.size / order.framing.nbytes
        while max(stalls.values(), default=0) < _LOOKS:
            before = dict(pipeline.received)
            await asyncio.sleep(stall_timeout / _LOOKS)
            slow = (
                key for key in pipeline.starved() if pipeline.received[key] - before[key] < least
            )
            stalls = {key: stalls.get(key, 0) + 1 for key in slow}
        worst = max(sorted(stalls), key=stalls.__getitem__)
        self._report(order, events.Broke(worst, f"it stalled for {stall_timeout:g} s"))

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
