"""The JSON routes by which people watch a run."""

from collections.abc import Callable

from aiohttp import web

from gradnet.protocol.machine import Machine
from gradnet.protocol.status import recent_records, record_of
from gradnet.reports import BackwardPassStats
from gradnet.transport.responses import http_error, json_response, whole_number


class Monitoring:
    def __init__(
        self, machine: Machine, stats: Callable[[], BackwardPassStats], now: Callable[[], float]
    ) -> None:
        self._machine = machine
        self._current_stats = stats
        self._now = now

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/stats", self._stats),
            web.get("/peers", self._peers),
            web.get("/steps", self._steps),
            web.get("/steps/{step}", self._step),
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
