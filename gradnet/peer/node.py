"""The node: feeds a peer's state machine from sockets and its caller, and does what it says."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Coroutine, Iterator
from typing import Any

from aiohttp import web

from gradnet.config import PeerConfig
from gradnet.errors import (
    DisconnectedError,
    GradnetError,
    OutOfStepError,
    ProtocolError,
    StepTimeoutError,
)
from gradnet.peer.arguments import FromStep, Handover, made_up_name
from gradnet.peer.dial import dial
from gradnet.peer.result import Result, make_result
from gradnet.protocol import actions
from gradnet.protocol import messages as m
from gradnet.protocol.member import Member
from gradnet.reports import NodeStats
from gradnet.tensors.layout import Layout
from gradnet.tensors.packing import Packed
from gradnet.tensors.tree import Tree
from gradnet.transport.channel import CLOSE_SECONDS, Channel
from gradnet.transport.client import NETWORK_ERRORS, cause_of, open_session
from gradnet.transport.loop import cancel
from gradnet.transport.server import Server, json_response
from gradnet.transport.streams import Streams

log = logging.getLogger("gradnet.peer")


class Node:
    """Make one with `join`, and use it from that event loop alone."""

    @classmethod
    async def join(cls, config: PeerConfig, from_step: FromStep) -> "Node":
        name = config.name or made_up_name()
        async with contextlib.AsyncExitStack() as resources:
            server = Server(config.listen, config) if config.listen else None
            if server:
                resources.push_async_callback(server.stop)
            session = await resources.enter_async_context(open_session(config))
            channel, welcome = await dial(session, config, m.Hello(name, from_step))
            streams = Streams(session, config.coordinator, welcome.link)
            node = cls(config, Member(name, welcome), welcome, channel, streams)
            resources.push_async_callback(node._leave)
            if server:
                await server.start([web.get("/stats", node._serve_stats)])
                node.listen_url = server.url
            node._resources = resources.pop_all()
            return node

    def __init__(
        self,
        config: PeerConfig,
        member: Member,
        welcome: m.Welcome,
        channel: Channel,
        streams: Streams,
    ) -> None:
        self.member = member
        self.run_id = welcome.run_id
        self.listen_url: str | None = None
        self._config = config
        self._channel = channel
        self._streams = streams
        self._resources = contextlib.AsyncExitStack()
        self._gradient: Packed | None = None  # That of `member.contribution`.
        self._structure: tuple[Layout, Tree] | None = None
        self._inline_sent = self._inline_received = 0
        self._changed = asyncio.Event()
        self._busy = False
        self._silent_beats = 0
        self._silence = welcome.heartbeat_timeout
        self._tasks: set[asyncio.Task[None]] = set()
        self._transfer: asyncio.Task[None] | None = None
        self._reader = self._spawn(self._read())
        self._spawn(self._beat(welcome.heartbeat_interval, welcome.heartbeat_timeout))
        self._act()

    async def aggregate(self, handover: Handover) -> Result:
        gradient, layout = handover.gradient, handover.gradient.layout
        with self._one_caller():
            self._structure = (layout, handover.skeleton)
            small = layout.nbytes <= m.INLINE_BYTES
            data = gradient.read(layout, 0, layout.nbytes) if small else None
            if self.member.contribute(handover.weight, layout, data, handover.scalars):
                self._gradient = gradient
                self._inline_sent += len(data or b"")
            self._act()
            try:
                async with asyncio.timeout(handover.timeout):
                    while not (result := self._take()):
                        await self._change()
                    return result
            except TimeoutError:
                raise StepTimeoutError(
                    f"no result for step {self.member.handed + 1} within {handover.timeout:g} s; "
                    "the contribution may still commit, and that result then comes next"
                ) from None
            finally:
                if self._gradient is gradient:  # It is still needed, but the caller moves on.
                    gradient.detach()

    async def next_missed(self) -> Result | None:
        """The next result, if it has committed already."""
        with self._one_caller():
            while not self.member.caught_up:
                if result := self._take():
                    return result
                await self._change()
            return None

    async def close(self) -> None:
        await self._resources.aclose()

    async def _leave(self) -> None:
        self._fail(DisconnectedError(f"{self.member.name} is closed"))
        try:
            await asyncio.wait([self._reader], timeout=CLOSE_SECONDS)  # It sees `Leave` answered.
        finally:
            await cancel(*self._tasks)
            await self._channel.close()

    @contextlib.contextmanager
    def _one_caller(self) -> Iterator[None]:
        if self._busy:
            raise GradnetError("a peer serves one call at a time, and another is under way")
        self._busy = True
        try:
            yield
        finally:
            self._busy = False

    def _take(self) -> Result | None:
        try:
            taken = self.member.take()
        finally:
            self._act()
        return make_result(*taken, self._structure) if taken else None

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _act(self) -> None:
        for action in self.member.actions():
            match action:
                case actions.Tell(message):
                    self._channel.send(message)
                case actions.Transfer(plan):
                    if self._transfer:
                        self._transfer.cancel()
                    gradient = self._gradient
                    self._transfer = (
                        self._spawn(self._exchange(plan, gradient)) if plan and gradient else None
                    )
                case actions.Fetch(first, last):
                    self._spawn(self._fetch(first, last))
                case actions.Log(level, text):
                    log.log(level, "%s", text)
        if not self.member.contribution:
            self._gradient = None
        self._changed.set()

    def _fail(self, error: GradnetError) -> None:
        self.member.fail(error)
        self._act()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (cause := task.exception()):
            error = DisconnectedError(f"{self.member.name} can't go on: {cause!r}")
            error.__cause__ = cause
            self._fail(cause if isinstance(cause, GradnetError) else error)

    async def _read(self) -> None:
        while message := await self._channel.receive():
            self._silent_beats = 0
            if isinstance(message, m.Commit):
                self._inline_received += len(message.data or b"")
            self.member.receive(message)
            self._act()
        raise DisconnectedError(f"lost the coordinator at {self._config.coordinator}")

    async def _beat(self, interval: float, timeout: float) -> None:
        # Silence is counted in beats, so that time for which this process stood still isn't.
        reported = 0
        while not self.member.error:
            await asyncio.sleep(interval)
            downloaded = self._streams.bytes_received - reported
            reported += downloaded
            self._silent_beats = 0 if downloaded else self._silent_beats + 1
            if self._silent_beats > math.ceil(timeout / interval):
                url = self._config.coordinator
                raise DisconnectedError(f"the coordinator at {url} was silent for {timeout:g} s")
            self._channel.send(m.Heartbeat(downloaded))

    async def _exchange(self, plan: m.Plan, gradient: Packed) -> None:
        try:
            self.member.downloaded(plan, *await self._streams.exchange(plan, gradient))
        except (*NETWORK_ERRORS, ProtocolError) as error:
            self.member.interrupted(plan, cause_of(error))
        self._act()

    async def _fetch(self, first: int, last: int) -> None:
        failure: GradnetError | None = None
        deliveries = self._streams.fetch(first, last, self._silence)
        try:
            async with contextlib.aclosing(deliveries):
                async for delivery in deliveries:
                    room = self.member.fetched(delivery)
                    self._act()
                    if not room:
                        break
        except OutOfStepError as error:
            failure = error
        except (*NETWORK_ERRORS, ProtocolError) as error:
            failure = DisconnectedError(f"can't download step {first}: {cause_of(error)}")
            await asyncio.sleep(0.2)
        self.member.fetch_ended(failure)
        self._act()

    async def _serve_stats(self, request: web.Request) -> web.Response:
        member = self.member
        stats = NodeStats(
            name=member.name,
            coordinator=self._config.coordinator,
            run_id=self.run_id,
            connected=member.error is None,
            step=member.handed,
            latest_step=member.latest,
            waiting=member.waiting,
            included_steps=member.included_steps,
            missed_steps=member.missed_steps,
            bytes_sent=self._streams.bytes_sent + self._inline_sent,
            bytes_received=self._streams.bytes_received + self._inline_received,
        )
        return json_response(stats)
