"""The processes of the coordinator and of a dedicated reducer, and what all nodes share."""

import asyncio
import contextlib
import logging

from gradnet.errors import GradnetError
from gradnet.protocol import messages as m
from gradnet.settings.models import ReducerConfig
from gradnet.transport.headers import HeaderKind, StreamHeader
from tests.simulation.network import Host
from tests.simulation.patches import Daemon, serve_as_reducer
from tests.simulation.way_checks import check_way

URL = "http://192.0.2.1:7700"

REDUCER_PHASES = ("assigned", "summing", "reduced", "uploading its share", "unassigned")
_PHASE_ON_SENDING = {
    m.Snapshot: "donating",
    m.Downloaded: "awaiting the commit",
    m.ShareReduced: "reduced",
}
_PHASE_ON_RECEIVING = {
    m.Plan: "uploading",
    m.Probe: "probing",
    m.SnapshotRequest: "taking a snapshot",
    m.Snapshot: "downloading state",
    m.Assign: "assigned",
    m.Call: "called",
    m.Unassign: "unassigned",
}
_PHASE_ON_REQUESTING = {HeaderKind.RESULTS: "fetching", HeaderKind.SHARE: "uploading its share"}


class Node(Host):
    """A process that runs its `main` and exits. The stand-ins tell it what it does meanwhile."""

    blocks_upgrades = False

    def __init__(self, world, name):
        super().__init__(world)
        self.name = name
        self.alive = True
        """Until it dies, hangs for good or begins to leave."""
        self.out_of_memory = False
        """Whether its next sum fails for want of memory."""
        self._main = None
        self.call_later(0, self._start)

    def __repr__(self):
        return self.name

    def leave(self):
        self.alive = False
        self.call_later(0, lambda: self._main.cancel())

    def exit(self, abruptly=False):
        self.alive = False
        super().exit(abruptly)

    def stated_bandwidth(self):
        return 8 * self.rate if self.random.random() < self.world.stating_bandwidth else None

    def check(self, check, *arguments):
        """Call a check from inside gradnet's code, which must not see it fail."""
        if self.running:
            try:
                check(*arguments)
            except Exception as error:
                self.clock.fail(error)

    def logged(self, record):
        if self.running:
            self.clock.note(self.name, f"{record.levelname} {record.getMessage()}")
            if record.levelno >= logging.ERROR:
                error = record.exc_info[1] if record.exc_info else None
                self.clock.fail(error or AssertionError(f"no error is logged: {record.msg}"))

    def about_to_write(self):
        """A frame is about to go out, or a record into the journal."""

    def reach(self, phase):
        pass

    def _start(self):
        async def run():
            try:
                with contextlib.suppress(asyncio.CancelledError):
                    await self.main()
            except Exception as error:
                self.call_exception_handler({"exception": error})
            self.exit()

        self._main = self.create_task(run())

    def _perhaps_repeat(self, client, message, again):
        """While `client` is hit by `repeat_messages`, call `again` to send `message` once more."""

        def repeat():
            client.hinder(0.2)
            self.clock.note(f"{client.name} AGAIN", message)
            again()

        if client.repeating_until > self.clock.now and self.random.random() < 0.5:
            self.world.seen["twice", type(message).__name__] += 1
            if self.random.random() < 0.5:
                repeat()
            else:
                delay = self.random.uniform(0, 0.3)
                self.world.disturb(delay)
                self.call_later(delay, repeat)


class Coordinator(Node):
    def __init__(self, world):
        super().__init__(world, "coordinator")
        self.blocks_upgrades = world.proxied
        self.daemon = None
        self.slow_disk_until = 0.0
        self.journaled = set()
        """The digests of the commits that it has written."""
        self.pending_death = None
        """The kind of message and the number of further writes after which it dies, and how."""
        if before := world.coordinator:
            self.machine, self.rate = before.machine, before.rate

    async def main(self):
        async with Daemon(self.world.config) as self.daemon:
            await self.daemon.ended.wait()

    def check_report(self):
        """Read its statistics, unless it is in the middle of something."""
        if self.alive and self.daemon and not self.ready:
            self.world.checks.check_report(self)

    def thread_seconds(self):
        return max(self.random.uniform(0.0001, 0.01), self.slow_disk_until - self.clock.now)

    def about_to_write(self):
        if self.pending_death and self.pending_death[0] is None:
            _, writes, die = self.pending_death
            self.pending_death = (None, writes - 1, die) if writes else die()

    def sent(self, socket, message, again):
        client = socket.end.other.host
        if type(message) is not m.Heartbeat:
            self.clock.note(f"{client.name} <", message)
            self.check(self.world.checks.coordinator_sent, self, socket, message)
            self._approach_death(message)
        self._perhaps_repeat(client, message, again)

    def received(self, socket, message):
        if type(message) is not m.Heartbeat:
            self.check(self.world.checks.coordinator_received, self, socket, message)

    def committed(self, commit, *details):
        self.check(self.world.checks.committed, self, commit, *details)
        self._approach_death(commit)

    def logged(self, record):
        super().logged(record)
        self.check(self.world.checks.coordinator_logged, record.getMessage())

    def _approach_death(self, message):
        if self.pending_death and self.pending_death[0] is type(message):
            self.pending_death = (None, *self.pending_death[1:])


class Client(Node):
    """A node that dials the coordinator."""

    def __init__(self, world, name, listens):
        super().__init__(world, name)
        self.listens = listens
        self.phase = "joining"
        self.control = None
        """Its end of its latest control channel."""
        self.hello = self.welcome = None
        """The first `Hello` that it sent, and the last `Welcome` that it got."""
        self.repeating_until = 0.0
        """Until then, messages from and to it may come twice."""
        self.hindered_until = -1.0
        """When the last fault that hit it ended. Until then little is promised to it."""
        self.ways = {"direct"}
        """Those that it has told the coordinator of."""
        self._plans = {}  # By the header of their streams.
        self.settings = {"insecure": True, "bandwidth": self.stated_bandwidth(), "listen": "none"}
        self.behind_router = self.random.random() < world.network.firewalled
        if listens and not isinstance(self, DedicatedReducer) and self.random.random() < 0.4:
            self.settings |= {"listen": "auto", "token": "the-token-of-the-run"}
        elif listens:
            port = claimed = next(world.numbers)
            if self.random.random() < world.network.firewalled / 2:
                claimed = self.random.randint(1, port + 1)  # Another's, or nobody's.
            host = self.random.choice(["0.0.0.0", f"192.0.2.{self.machine}"])
            self.settings |= {"listen": f"{host}:{port}", "advertise": f"{host}:{claimed}"}

    @property
    def ever_hindered(self):
        return self.hindered_until >= 0

    def hinder(self, seconds=0.0):
        """Note that a fault affects this node for `seconds` from now."""
        self.hindered_until = max(self.hindered_until, self.clock.now + seconds)

    def streams(self):
        """The streams that it has dialled."""
        return [end for end in self.ends if end.dialled and end is not self.control]

    def reach(self, phase):
        """Note what it is doing, and spring a trap that waits for that."""
        self.phase = phase
        if (traps := self.world.traps.get(phase)) and self.alive:
            traps.pop()(self)

    def requested(self, stream):
        if phase := _PHASE_ON_REQUESTING.get(stream.kind):
            self.reach(phase)

    def uploading(self, stream):
        self.world.seen["exchange", stream.way] += 1
        self.check(check_way, self, stream)
        self.check(self.world.checks.uploading, stream, self._plans[stream.header])

    def sent(self, socket, message, again):
        if type(message) is m.Hello:
            self.control, self.hello = socket.end, self.hello or message
            self.reach("redialling" if self.welcome else "joining")
        if type(message) is not m.Heartbeat:
            self.clock.note(f"{self.name} >", message)
            self.check(self.world.checks.client_sent, self, message)
        if type(message) is m.Probed:
            self.ways.update(found.way for found in message.findings if not found.failure)
        if phase := _PHASE_ON_SENDING.get(type(message)):
            self.reach(phase)
        self._perhaps_repeat(self, message, again)

    def received(self, socket, message):
        if type(message) is m.Welcome:
            self.welcome = message
        elif type(message) is m.Plan:
            header = StreamHeader(HeaderKind.EXCHANGE, message.step, message.attempt)
            self._plans[header.pack()] = message
        if phase := _PHASE_ON_RECEIVING.get(type(message)):
            self.reach(phase)


class DedicatedReducer(Client):
    def __init__(self, world, name):
        super().__init__(world, name, listens=True)

    async def main(self):
        config = ReducerConfig(coordinator=URL, **self.settings)
        try:
            await serve_as_reducer(config, self.name, lambda url: None)
            reason = "it returned"
        except GradnetError as error:
            reason = repr(error)
        excused = self.repeating_until or self.name in self.world.checks.namesakes
        assert excused, f"a reducer stays: {reason}"
