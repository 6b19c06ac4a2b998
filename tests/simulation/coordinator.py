"""Drives the real `CoordinatorState` as the daemon does, over the simulated network."""

import itertools
from functools import partial

from gradnet.monitor.status import RunMonitor
from gradnet.protocol import actions
from gradnet.protocol import messages as m
from gradnet.protocol.coordinator.state import CoordinatorState
from gradnet.protocol.messages import Hello
from tests.simulation.collector import Collector
from tests.simulation.control import Control
from tests.simulation.network import Process
from tests.simulation.reducer import FakeReducer
from tests.simulation.relay import Relay

_TICK_SECONDS = 0.15  # Coarser than the daemon's, yet not so as to look like a freeze.


class Coordinator(Process):
    def __init__(self, world):
        super().__init__(world.clock, "coordinator")
        past, entries = world.journal.read() if world.journal else (None, [])
        self.machine = CoordinatorState(
            world.config,
            world.new_run_id,
            self.clock.now,
            past,
            world.topology.coordinator.contact.machine,
        )
        self.monitor = RunMonitor(self.machine.run, self._do, entries)
        self.reducer = FakeReducer(world, self, self._report)
        self.collector = Collector(world, self._report)
        self.site = world.topology.coordinator
        self.relay = Relay()
        self.peers = {}
        """By link."""
        self._world = world
        self._controls = {}
        self._doom = None
        self.after(0, self._tick)

    def doom(self, kind, more, die):
        """Call `die` just before the next action of `kind`, or `more` actions later."""
        self._doom = (kind, more, die)

    def spare(self):
        """Call off a death that is still to come. Returns whether it is alive."""
        self._doom = None
        return self.alive

    def stop(self):
        self.machine.stop(returning=True)
        self.act()
        self.exit()

    # Routes

    def accept_control(self, end, peer):
        link = f"link-{end.number}"
        self.peers[link] = peer
        on_message, on_close = partial(self._receive, link), partial(self._disconnected, link)
        self._controls[link] = Control(self._world, end, peer, on_message, on_close)
        self.machine.connected(link, f"10.0.0.{peer.site.machine}", self.clock.now)

    def accept_stream(self, end, link, plan):
        member = self.machine.run.members.by_channel.get(link)
        self.reducer.accept(end, member and member.node.number, plan)

    def accept_pipe(self, end, link, plan):
        """For a probe."""
        end.send("") if self._name_of(link) else end.close()

    def accept_fetch(self, end, link, steps):
        """Send each delivery and then "end", or "gone" if the first isn't held."""
        history = self.machine.run.steps.history
        if self._name_of(link):
            for delivery in itertools.takewhile(bool, map(history.get, steps)):
                end.send(delivery)
            end.send("end" if history.get(steps[0]) else "gone")
        end.close()

    # The state machine's events and actions

    def act(self):
        checks = self._world.checks
        while batch := self.machine.actions(self.clock.now):
            if self.monitor.run is not self.machine.run:
                self.monitor = RunMonitor(self.machine.run, self._do)
            checks.coordinator_decided(self, batch)
            for action in batch:
                if self._doom:
                    self._count_down(action)
                if not self.alive:
                    return
                self._do(action)
        checks.coordinator_rests(self.machine.run)

    def _count_down(self, action):
        kind, more, die = self._doom
        if kind is None or isinstance(action, kind):
            self._doom = (None, more - 1, die) if more else die()

    def _do(self, action):
        match action:
            case actions.Send("", m.Assign() as order):
                self.reducer.begin(order)
            case actions.Send("", _):
                self.collector.end()
                self.reducer.end()
            case actions.Send(link, message):
                self._controls[link].send(message)
            case actions.Close(link):
                self._controls.pop(link).end.close()
            case actions.ReduceInline(order, contributions):
                self.reducer.begin(order, contributions)
                self.reducer.end()
            case actions.Collect():
                self.collector.begin(action)
                self.collector.take_own(self.reducer.result)
            case actions.OpenRelay():
                self.relay.open(action)
            case actions.EndRelay(transfer):
                self.relay.end(transfer)
            case actions.RecordRun() | actions.RecordStep():
                step = isinstance(action, actions.RecordStep)
                entry = self.monitor.committed(action.delivery.commit) if step else None
                if self._world.journal:
                    self._world.journal.records.append((action, entry))
            case actions.Elapsed(seconds):
                self.reducer.progress(seconds)
                self.monitor.stragglers.sample(seconds)
            case actions.Log(_, text):
                self.clock.note(self.name, text)

    def _tick(self):
        self.machine.tick(self.clock.now)
        self.after(_TICK_SECONDS, self._tick)

    def _receive(self, link, message):
        if isinstance(message, Hello) and not self.peers[link].alive:
            self._world.checks.namesakes.add(message.name)  # It may come after its successor's.
        self.machine.receive(link, message, self.clock.now)

    def _disconnected(self, link):
        del self._controls[link]
        self.machine.disconnected(link, self.clock.now)

    def _report(self, report, payload=None):
        self.machine.report(report, self.clock.now, payload or self.reducer.result)
        if isinstance(report, m.ShareReduced):
            self.collector.take_own(self.reducer.result)

    def _name_of(self, link):
        seat = self.machine.run.members.by_channel.get(link)
        return seat.name if seat else None
