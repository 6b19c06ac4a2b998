"""The coordinator: feeds the state machine from sockets and a clock, and does what it says."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterator
from types import TracebackType
from typing import Self

from aiohttp import web

from gradnet.coordinator.collector import Collector
from gradnet.coordinator.journal import Journal
from gradnet.coordinator.state_transfer import Relay
from gradnet.coordinator.streams import Streams
from gradnet.coordinator.writer import JournalWriter
from gradnet.errors import ProtocolError
from gradnet.monitor.dashboard import Dashboard
from gradnet.monitor.reports import BackwardPassStats, PeerReport, StepRecord
from gradnet.monitor.routes import Monitoring
from gradnet.monitor.status import stats_of
from gradnet.protocol import actions
from gradnet.protocol.coordinator.state import CoordinatorState
from gradnet.protocol.events import AttemptEvent, Collecting, Uploading
from gradnet.protocol.timing import stall_timeout
from gradnet.protocol.traffic import Assign
from gradnet.reducer.host import Reducer
from gradnet.reducer.summation import reduce_inline
from gradnet.settings.models import CoordinatorConfig
from gradnet.transport import routes
from gradnet.transport.channel import Channel
from gradnet.transport.identity import machine_id
from gradnet.transport.loop import cancel
from gradnet.transport.responses import cut, http_error, origin_of
from gradnet.transport.server import Server
from gradnet.transport.sockets import descriptor_limit

log = logging.getLogger("gradnet.coordinator")

_DESCRIPTORS_PER_NODE = 3  # Its control channel, and the two streams that it may keep.
_OTHER_DESCRIPTORS = 64


class _Connection:
    """A control channel, and the requests that must end with it."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.closed = asyncio.Event()
        self.requests: dict[int, web.Request] = {}


class Coordinator:
    """Serves within `async with`.

    Making one binds the port and opens the journal, or raises `ConfigError` or `JournalError`.
    """

    def __init__(self, config: CoordinatorConfig) -> None:
        with contextlib.ExitStack() as undo:
            journal = None
            if config.state_dir:
                journal = Journal(config.state_dir, config.retain_steps)
                undo.callback(journal.close)
            past = journal.read() if journal else None
            self.server = Server(config.listen, config, directory=config.state_dir)
            undo.pop_all()
        self._epoch = time.time() - time.monotonic()
        self.machine = CoordinatorState(
            config, lambda: secrets.token_hex(6), self.now(), past, machine_id()
        )
        self.ended = asyncio.Event()
        """Set if it can't go on. Leaving `async with` then raises the reason."""
        self.may_return = journal is not None
        """Whether its peers wait for a successor when it stops. Otherwise they get an error."""
        self._failure: Exception | None = None
        self._journal = journal and JournalWriter(
            journal, config.heartbeat_timeout, self.now, self._deliver, self._give_up
        )
        self._limits = config.limits
        self._relay = Relay()
        self._reducer = Reducer(self._report)
        self._collector = Collector(self._reducer, self._report)
        self._reducer.stall_timeout = stall_timeout(config)
        self._monitoring = Monitoring(self.machine, self.stats, self.now)
        self._connections: dict[str, _Connection] = {}
        self._acting = self._warned_of_limit = False
        self._ticker: asyncio.Task[None] | None = None

    def now(self) -> float:
        """Unix time that never jumps."""
        return self._epoch + time.monotonic()

    def stats(self) -> BackwardPassStats:
        nbytes, now = self._reducer.nbytes + self._collector.nbytes, self.now()
        stats = stats_of(self.machine.run, nbytes, now, self.machine.joiners(now))
        return self._journal.explain(stats) if self._journal else stats

    def peers(self) -> list[PeerReport]:
        """The members and the last peers to go, by name."""
        return self.machine.run.roster.report()

    def last_step(self) -> StepRecord | None:
        """The record of the last committed step."""
        return self.machine.run.steps.records.last

    def set_start_peers(self, count: int, only_if_founding: bool = False) -> None:
        """For this run and later ones. With `only_if_founding`, not once a step has committed."""
        if self.machine.run.founding or not only_if_founding:
            self.machine.run.start_peers = count

    def wait_for_start_peers(self) -> None:
        """Close no further step until the run has `start_peers` members, as at its start."""
        self.machine.run.steps.started = False

    async def __aenter__(self) -> Self:
        guard = self.server.guard
        dashboard = Dashboard(guard)
        streams = Streams(self.machine, self._reducer, self._collector, self._relay, self._tie)
        protocol = [web.get(routes.CONTROL, self._control), *streams.routes()]
        await self.server.start(
            {
                guard.member: protocol,
                guard.monitor: self._monitoring.routes(),
                dashboard.check: dashboard.routes(),
            }
        )
        self._ticker = asyncio.create_task(self._tick())
        if self._journal:
            self._journal.start()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await cancel(self._ticker)
        self.machine.stop(returning=self.may_return)
        self._act()
        if self._journal:
            await self._journal.close()
        # Stopping the server stops it reading, so let the channels say goodbye first.
        await asyncio.gather(
            *(connection.channel.close() for connection in self._connections.values())
        )
        await self.server.stop()
        if self._failure:
            raise self._failure

    async def _tick(self) -> None:
        try:
            while True:
                if self._journal:  # While peers wait for the disk, no clock runs against them.
                    await self._journal.written.wait()
                again_at = self.machine.tick(self.now(), self._reducer.starved())
                self._act()
                await asyncio.sleep(max(again_at - self.now(), 0.001))
        except Exception as error:  # Without its clock it would serve on, and wait for ever.
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._failure = error
        self.machine.stop(returning=True)
        self._act()
        self.ended.set()

    async def _control(self, request: web.Request) -> web.StreamResponse:
        self._check_room()
        socket = web.WebSocketResponse(compress=False, max_msg_size=self._limits.max_message_bytes)
        try:
            await socket.prepare(request)
        except ConnectionError:  # The caller has hung up already.
            return web.Response()
        key = secrets.token_urlsafe(16)
        connection = self._connections[key] = _Connection(Channel(socket, self._limits))
        self.machine.connected(key, origin_of(request), self.now())
        self._act()
        reader = asyncio.create_task(self._read(key, connection))
        try:
            await connection.closed.wait()
            await cancel(reader)
            for other in connection.requests.values():
                cut(other)
            await connection.channel.close()
        finally:
            del self._connections[key]
            if self._journal:
                self._journal.forget(key)
            cut(request)
        return socket

    def _check_room(self) -> None:
        """Refuse a node at once, rather than have its streams fail in the middle of a step."""
        limit = descriptor_limit()
        if _OTHER_DESCRIPTORS + _DESCRIPTORS_PER_NODE * (len(self._connections) + 1) > limit:
            reason = (
                f"the coordinator may open {limit} files, which is enough for only "
                f"{len(self._connections)} peers and reducers; raise ulimit -n there"
            )
            if not self._warned_of_limit:
                self._warned_of_limit = True
                log.warning("%s", reason)
            raise http_error(web.HTTPServiceUnavailable, reason)

    async def _read(self, key: str, connection: _Connection) -> None:
        def on_piece(nbytes: int) -> None:
            self.machine.receiving(key, nbytes, self.now())

        try:
            while message := await connection.channel.receive(on_piece):
                self.machine.receive(key, message, self.now())
                self._act()
        except ProtocolError as error:
            self.machine.malformed(key, str(error))
        except Exception:
            log.exception("internal error; dropping the connection that led to it")
        finally:
            connection.closed.set()
            ended = (
                self.machine.damaged if connection.channel.damaged else self.machine.disconnected
            )
            ended(key, self.now())
            self._act()

    @contextlib.contextmanager
    def _tie(self, key: str, request: web.Request) -> Iterator[None]:
        """Have `request` cut if the control channel `key` closes."""
        requests = self._connections[key].requests
        requests[id(request)] = request
        try:
            yield
        finally:
            del requests[id(request)]

    def _report(
        self, order: actions.Reduce | actions.Collect | Assign, event: AttemptEvent
    ) -> None:
        if isinstance(order, Assign) and not self._reducer.is_current(order):
            return  # Another run may be at the same step and attempt.
        self.machine.report(order, event, self.now())
        bytes_alone = isinstance(event, Collecting) and not (event.done or event.failure)
        if not (bytes_alone or isinstance(event, Uploading)):  # Those lead to nothing.
            self._act()

    def _act(self) -> None:
        if self._acting:  # An action led to an event. The loop below sees to its consequences.
            return
        self._acting = True
        try:
            while batch := self.machine.actions(self.now()):
                for action in batch:
                    self._do(action)
        finally:
            self._acting = False

    def _do(self, action: actions.CoordinatorAction) -> None:
        match action:
            case actions.Send() | actions.Close():
                (self._journal.send if self._journal else self._deliver)(action)
            case actions.Reduce(inline=True):
                self._report(action, reduce_inline(action))
            case actions.Reduce():
                self._reducer.begin(action.assignment)
            case actions.Collect():
                self._collector.begin(action)
            case actions.EndAttempt():
                self._reducer.end()
                self._collector.end()
            case actions.OpenRelay():
                self._relay.open(action)
            case actions.EndRelay(transfer):
                self._relay.end(transfer)
            case actions.RecordRun() | actions.RecordStep() if self._journal:
                self._journal.record(action)
            case actions.Log():
                self._monitoring.tell(action)

    def _deliver(self, action: actions.Send | actions.Close) -> None:
        connection = self._connections[action.channel_id]
        if isinstance(action, actions.Close):
            connection.closed.set()
        elif not connection.channel.send(action.message):
            self.machine.malformed(action.channel_id, "it has stopped reading its messages")
