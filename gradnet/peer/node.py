"""The node: feeds a peer's state machine from the network, and does what it says."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace

from aiohttp import web

from gradnet.errors import DisconnectedError, GradnetError, OutOfStepError
from gradnet.monitor.reports import NodeStats
from gradnet.peer.exchange import Exchanger
from gradnet.peer.state_transfer import OfferedSnapshots
from gradnet.protocol import actions
from gradnet.protocol import messages as m
from gradnet.protocol.peer.state import PeerState
from gradnet.protocol.timing import MIN_RATE
from gradnet.protocol.traffic import ToReducer
from gradnet.reducer.remote import RemoteReducer
from gradnet.settings.models import PeerConfig
from gradnet.tensors.layout import Bytes
from gradnet.tensors.packing import Packed
from gradnet.transport.channel import CLOSE_SECONDS, Channel, too_slow
from gradnet.transport.client import Client
from gradnet.transport.dial import contact_of, dial, redial
from gradnet.transport.failures import cause_of
from gradnet.transport.named_tasks import NamedTasks
from gradnet.transport.requests import Requests
from gradnet.transport.responses import json_response
from gradnet.transport.server import Server
from gradnet.transport.stream import STREAM_ERRORS, Kind

_log = logging.getLogger("gradnet.peer")


class Node:
    """Make one with `join`, and use it from that event loop alone."""

    @classmethod
    async def join(cls, config: PeerConfig, hello: m.Hello) -> "Node":
        async with contextlib.AsyncExitStack() as resources:
            server = Server(config.listen, config, config.encrypted) if config.listen else None
            if server:
                resources.push_async_callback(server.stop)
            client = await resources.enter_async_context(Client(config))
            hello = replace(hello, contact=contact_of(config, server))
            channel, welcome = await dial(client, config, lambda: hello)
            node = cls(config, PeerState(hello, welcome), client, channel)
            resources.push_async_callback(node._leave)
            if server:
                ticketed = node._remote_reducer.routes({Kind.TAKE_STATE: node._snapshots.send})
                stats = [web.get("/stats", node._serve_stats)]
                await server.start(
                    {server.guard.monitor: stats, node._remote_reducer.caller_of: ticketed}
                )
                node.listen_url = server.url
            node._resources = resources.pop_all()
            return node

    def __init__(
        self, config: PeerConfig, member: PeerState, client: Client, channel: Channel
    ) -> None:
        self.member = member
        self.listen_url: str | None = None
        self.gradient: Packed | None = None
        """That of `member.contribution`."""
        self._config = config
        self._client = client
        self._tasks = NamedTasks(self._crashed)
        self._requests = Requests(client)
        self._remote_reducer = RemoteReducer(self._requests, self._tell, self._tasks.run)
        self._snapshots = OfferedSnapshots()
        self.exchanger = Exchanger(self._requests, self._remote_reducer)
        self._resources = contextlib.AsyncExitStack()
        self._inline_sent = self._inline_received = 0
        self._reconnects = 0
        self._cut_off = 0  # The number of the last contribution that lost its connection.
        self._committed_at: float | None = None
        self._changed = asyncio.Event()
        self._use(channel)

    @property
    def since_commit(self) -> float | None:
        """The seconds since the last one came."""
        return None if self._committed_at is None else time.monotonic() - self._committed_at

    async def change(self) -> None:
        """Carry out what the state machine asks for, and wait for the next event."""
        self.act()
        self._changed.clear()
        await self._changed.wait()

    def act(self) -> None:
        for action in self.member.actions():
            match action:
                case actions.Tell(message):
                    self._inline_sent += len(getattr(message, "data", None) or b"")
                    self._channel.send(message)
                case actions.Exchange(plan):
                    gradient = self.gradient
                    self._tasks.run(
                        "step", self._exchange(plan, gradient) if plan and gradient else None
                    )
                case actions.Fetch(steps):
                    self._tasks.run("fetch", self._fetch(steps) if steps else None)
                case actions.UploadState(transfer, payload) if transfer in self._snapshots.joiners:
                    self._snapshots.offer(transfer, payload, self.member.welcome.stall_timeout)
                case actions.UploadState(transfer, payload):
                    self._tasks.run(f"donation {transfer}", self._upload_state(transfer, payload))
                case actions.DownloadState(snapshot):
                    self._tasks.run("state", self._download_state(snapshot) if snapshot else None)
                case actions.Reconnect():
                    self._tasks.cancel_all()
                    self._forget_others()
                    self._tasks.run("dial", self._reconnect())
                case actions.Log(level, text):
                    self.log(level, text)
        if not self.member.contribution:
            self.gradient = None
        if self.member.error:  # Else steps would wait for a peer that returned only to be silent.
            self._tasks.run("dial", None)
        self._changed.set()

    def log(self, level: int, text: str) -> None:
        about = {"run_id": self.member.welcome.run_id, "step": self.member.results.latest + 1}
        _log.log(level, "%s", text, extra=about)

    def fail(self, error: GradnetError) -> None:
        self.member.fail(error)
        self.act()

    async def close(self) -> None:
        await self._resources.aclose()

    async def _leave(self) -> None:
        self.fail(DisconnectedError(f"{self.member.name} is closed"))
        try:
            if reader := self._tasks.get("read"):  # It sees `Leave` answered.
                await asyncio.wait([reader], timeout=CLOSE_SECONDS)
        finally:
            await self._tasks.close()
            self._forget_others()
            await self._channel.close()

    def _use(self, channel: Channel) -> None:
        self._channel = channel
        for part in (self._requests, self._remote_reducer):
            part.use(self.member.welcome)
        self._tasks.run("read", self._read())
        self._tasks.run("beat", self._beat())
        self.act()

    def _forget_others(self) -> None:
        """What the coordinator said of other nodes ends with the control channel."""
        self._remote_reducer.use(None)
        self._snapshots.clear()
        self._requests.paths.close()

    def _tell(self, message: m.FromPeer) -> None:
        if self.member.up:
            self._channel.send(message)

    def _crashed(self, cause: BaseException) -> None:
        error = DisconnectedError(f"{self.member.name} can't go on: {cause!r}")
        error.__cause__ = cause
        self.fail(cause if isinstance(cause, GradnetError) else error)

    async def _reconnect(self) -> None:
        member, config = self.member, self._config
        await self._channel.close(wait=False)
        if (sent := member.contribution) and len(sent.data or b"") > MIN_RATE:
            if sent.number == self._cut_off:
                cause = too_slow(member.welcome.heartbeat_timeout)
                self.log(logging.WARNING, f"{member.name} keeps failing to hand in; {cause}")
            self._cut_off = sent.number
        channel, welcome = await redial(self._client, config, member.hello, member.welcome)
        self._reconnects += 1
        member.welcomed(welcome)
        # Whoever was warned of the loss must hear that it is over.
        level = logging.WARNING if member.position.step else logging.INFO
        self.log(level, f"{member.name} is back in run {welcome.run_id}")
        self._use(channel)

    async def _read(self) -> None:
        while self.member.connected and (message := await self._channel.receive()):
            self._receive(message)
        self.member.disconnected(self._channel.why_closed)
        self.act()

    def _receive(self, message: m.Message) -> None:
        if isinstance(message, ToReducer):
            self._remote_reducer.receive(message)
        elif isinstance(message, m.Probe):
            self._tasks.run(f"probe {message.number}", self._probe(message))
        else:
            if isinstance(message, m.Commit):
                self._inline_received += len(message.data or b"")
                self._committed_at = time.monotonic()
            elif isinstance(message, m.Donate) and message.joiner:
                self._snapshots.joiners[message.transfer] = message.joiner
            self.member.receive(message)
            self.act()

    async def _beat(self) -> None:
        welcome, reported = self.member.welcome, self._requests.bytes_received
        while self.member.up:
            await asyncio.sleep(welcome.heartbeat_interval)
            downloaded = self._requests.bytes_received - reported
            reported += downloaded
            if reason := self._channel.beat(welcome, heard=downloaded > 0):
                self.member.disconnected(reason)
            self.member.heartbeat(downloaded)
            self.act()

    async def _probe(self, probe: m.Probe) -> None:
        self._tell(await self._requests.paths.probe(probe))

    async def _exchange(self, plan: m.Plan, gradient: Packed) -> None:
        def on_break(reason: str, node: int) -> None:
            self.member.interrupted(plan, reason, node)
            self.act()

        if provisional := await self.exchanger.run(plan, gradient, on_break):
            self.member.downloaded(plan, *provisional)
            self.act()

    async def _fetch(self, steps: range) -> None:
        failure: GradnetError | None = None
        deliveries = self._requests.fetch(steps, lambda: self.member.results.crowded)
        try:
            async with contextlib.aclosing(deliveries):
                async for delivery in deliveries:
                    room = self.member.fetched(delivery)
                    self.act()
                    if not room:
                        break
        except OutOfStepError as error:
            failure = error
        except STREAM_ERRORS as error:
            failure = DisconnectedError(f"can't download step {steps[0]}: {cause_of(error)}")
            await asyncio.sleep(0.2)
        self.member.fetch_ended(failure)
        self.act()

    async def _upload_state(self, transfer: int, packed: Bytes) -> None:
        with contextlib.suppress(*STREAM_ERRORS):
            await self._requests.upload_state(transfer, packed)

    async def _download_state(self, snapshot: m.Snapshot) -> None:
        try:
            self.member.sync.arrived(snapshot, await self._requests.download_state(snapshot))
        except STREAM_ERRORS as error:
            self.member.sync.broke(snapshot, cause_of(error))
        self.act()

    async def _serve_stats(self, request: web.Request) -> web.Response:
        member = self.member
        stats = NodeStats(
            name=member.name,
            coordinator=self._config.coordinator,
            run_id=member.welcome.run_id,
            connected=member.up,
            reconnects=self._reconnects,
            step=member.position.step,
            latest_step=member.results.latest,
            waiting=member.waiting,
            included_steps=member.participation.included,
            missed_steps=member.participation.missed,
            bytes_sent=self._requests.bytes_sent + self._inline_sent,
            bytes_received=self._requests.bytes_received + self._inline_received,
            shares_reduced=self._remote_reducer.shares_reduced,
        )
        return json_response(stats)
