"""The routes by which people watch a run, and the timeline and log of what happens in it."""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache

from aiohttp import web

from gradnet.monitor.metrics import Metrics
from gradnet.monitor.openapi import Operation, Parameter, document
from gradnet.monitor.reports import BackwardPassStats, Event, HistoryPoint, PeerReport, StepRecord
from gradnet.monitor.series import MAX_POINTS, Series
from gradnet.monitor.status import RunMonitor
from gradnet.monitor.step_records import Entry
from gradnet.protocol.actions import Log
from gradnet.protocol.coordinator.state import CoordinatorState
from gradnet.protocol.fields import printable
from gradnet.protocol.messages import Commit
from gradnet.transport.responses import http_error, json_response

log = logging.getLogger("gradnet.coordinator")

_EVENTS_KEPT = 1000


class Monitor:
    """Follows the coordinator through its runs. The daemon tells it of commits and logs."""

    def __init__(
        self,
        state: CoordinatorState,
        entries: Iterable[Entry],
        stats: Callable[[], BackwardPassStats],
        now: Callable[[], float],
    ) -> None:
        self.current = RunMonitor(state.run, self.on_log, entries)
        self._state = state
        self._current_stats = stats
        self._now = now
        self._timeline: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        self._metrics = Metrics()

    def on_commit(self, commit: Commit) -> Entry | None:
        """Record a step, and return what the journal should keep of it."""
        self._follow_run()
        if entry := self.current.on_commit(commit):
            self._metrics.on_commit(entry.record)
        return entry

    def on_log(self, news: Log) -> None:
        self._follow_run()
        run, text = self._state.run, printable(news.text)
        about = {"run_id": run.run_id, "step": run.steps.history.latest + 1, "peer": news.peer}
        log.log(news.level, "%s", text, extra={"event": news.kind, **about})
        if news.kind:
            self._metrics.on_event(news.kind)
            number = self._timeline[-1].number + 1 if self._timeline else 1
            event = {"number": number, "time": self._now(), "kind": news.kind, "message": text}
            self._timeline.append(Event.model_validate(event | about))

    def routes(self) -> list[web.RouteDef]:
        table = self._table()
        described = cache(lambda: document(table))

        async def openapi(request: web.Request) -> web.Response:
            return json_response(described())

        return [
            *(route.served() for route in table),
            web.get("/openapi.json", openapi),
            web.get("/metrics", self._scrape),
        ]

    def _follow_run(self) -> None:
        """Turn to the next run, if there is one. The start of each run is logged."""
        if self.current.run is not self._state.run:
            self._metrics.on_run_end(self.current.run)
            self.current = RunMonitor(self._state.run, self.on_log)

    def _table(self) -> list[Operation]:
        return [
            Operation(
                "/stats",
                "stats",
                "The run's counters, and what it waits for.",
                BackwardPassStats,
                self._current_stats,
            ),
            Operation(
                "/peers",
                "peers",
                "The members and the last peers to go, by name.",
                list[PeerReport],
                lambda: self.current.peers(),
            ),
            Operation(
                "/steps",
                "steps",
                "The most recent step records, oldest first, without their layer_norms.",
                list[StepRecord],
                lambda limit: self.current.recent(limit, self._now()),
                [Parameter("limit", "The most records to give.", 100)],
            ),
            Operation(
                "/steps/{step}",
                "step",
                "The record of one step, open or committed.",
                StepRecord,
                self._step,
                [Parameter("step", "Steps count from 1.")],
                missing="The step has not opened, or is older than retain_steps.",
            ),
            Operation(
                "/history",
                "history",
                f"The run's course in at most {MAX_POINTS} points, oldest first.",
                list[HistoryPoint],
                self._history,
                [Parameter("last", "Cover only this many recent steps, of those that are kept.")],
                public=False,
            ),
            Operation(
                "/events",
                "events",
                f"The last {_EVENTS_KEPT} joins, failures and other events, oldest first.",
                list[Event],
                lambda after: [event for event in self._timeline if event.number > after],
                [Parameter("after", "Give only the events with a higher number.", 0)],
            ),
        ]

    def _step(self, step: int) -> StepRecord:
        if record := self.current.record(step, self._now()):
            return record
        gone = 0 < step <= self._state.run.steps.history.latest
        why = "is no longer kept (retain_steps)" if gone else "has not opened"
        raise http_error(web.HTTPNotFound, f"step {step} {why}")

    def _history(self, last: int | None) -> list[HistoryPoint]:
        records = self.current.records
        return (records.series if last is None else Series(records.recent(last))).points()

    async def _scrape(self, request: web.Request) -> web.Response:
        accept = request.headers.get("Accept", "")
        body, content_type = self._metrics.scrape(self.current, self._current_stats(), accept)
        return web.Response(body=body, headers={"Content-Type": content_type})
