"""The routes by which people watch a run, and the timeline and log of what happens in it."""

import logging
from collections import deque
from collections.abc import Callable

from aiohttp import web

from gradnet.protocol.actions import Log
from gradnet.protocol.fields import printable
from gradnet.protocol.machine import Machine
from gradnet.protocol.series import Series
from gradnet.protocol.status import recent_records, record_of
from gradnet.reports import BackwardPassStats, Event
from gradnet.transport.responses import http_error, json_response, whole_number

log = logging.getLogger("gradnet.coordinator")

_EVENTS_KEPT = 1000


class Monitoring:
    def __init__(
        self, machine: Machine, stats: Callable[[], BackwardPassStats], now: Callable[[], float]
    ) -> None:
        self._machine = machine
        self._current_stats = stats
        self._now = now
        self._timeline: deque[Event] = deque(maxlen=_EVENTS_KEPT)

    def tell(self, news: Log) -> None:
        run, text = self._machine.run, printable(news.text)
        about = {"run_id": run.run_id, "step": run.steps.history.latest + 1, "peer": news.peer}
        log.log(news.level, "%s", text, extra={"event": news.kind, **about})
        if news.kind:
            number = self._timeline[-1].number + 1 if self._timeline else 1
            event = {"number": number, "time": self._now(), "kind": news.kind, "text": text}
            self._timeline.append(Event.model_validate(event | about))

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/stats", self._stats),
            web.get("/peers", self._peers),
            web.get("/steps", self._steps),
            web.get("/steps/{step}", self._step),
            web.get("/history", self._history),
            web.get("/events", self._events),
        ]

    async def _stats(self, request: web.Request) -> web.Response:
        return json_response(self._current_stats())

    async def _peers(self, request: web.Request) -> web.Response:
        return json_response(self._machine.run.roster.report())

    async def _steps(self, request: web.Request) -> web.Response:
        limit = whole_number(request.query.get("limit", "100"), "limit")
        return json_response(recent_records(self._machine.run, limit, self._now()))

    async def _step(self, request: web.Request) -> web.Response:
        run, number = self._machine.run, whole_number(request.match_info["step"], "the step")
        if record := record_of(run, number, self._now()):
            return json_response(record)
        gone = 0 < number <= run.steps.history.latest
        why = "is no longer kept (retain_steps)" if gone else "has not opened"
        raise http_error(web.HTTPNotFound, f"step {number} {why}")

    async def _history(self, request: web.Request) -> web.Response:
        ledger = self._machine.run.steps.ledger
        if "last" not in request.query:
            return json_response(ledger.series.points())
        steps = whole_number(request.query["last"], "last")
        return json_response(Series(ledger.recent(steps)).points())

    async def _events(self, request: web.Request) -> web.Response:
        after = whole_number(request.query.get("after", "0"), "after")
        return json_response([event for event in self._timeline if event.number > after])
