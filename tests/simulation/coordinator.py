"""Drives the real `Machine` as the daemon does, over the simulated network."""

import itertools
from functools import partial

from gradnet.protocol import actions
from gradnet.protocol import messages as m
from gradnet.protocol.machine import Machine
from gradnet.protocol.wire import Decoder, Encoder
from tests.simulation.network import Process
from tests.simulation.reducer import FakeReducer


class Coordinator(Process):
    def __init__(self, world):
        super().__init__(world.clock, "coordinator")
        run_ids = (f"run-{number}" for number in itertools.count(1))
        self.machine = Machine(world.config, lambda: next(run_ids), self.clock.now)
        self.reducer = FakeReducer(world.checks.batches, self._report)
        self._checks = world.checks
        self._links = {}
        self.run(self._tick)

    # Routes

    def accept_control(self, end):
        link = f"link-{end.number}"
        self._links[link] = (end, Encoder())
        end.on_data = partial(self._receive, link, Decoder())
        end.on_close = partial(self._disconnected, link)
        self.machine.connected(link, "simulated", self.clock.now)

    def accept_stream(self, end, link, plan):
        self.reducer.accept(end, self._name_of(link), plan)

    def accept_fetch(self, end, link, first, last):
        """Send each delivery and then "end", or "gone" if the first isn't held."""
        history = self.machine.run.steps.history
        if self._name_of(link):
            for delivery in itertools.takewhile(bool, map(history.get, range(first, last + 1))):
                end.send(delivery)
            end.send("end" if history.get(first) else "gone")
        end.close()

    # The state machine's events and actions

    def act(self):
        while batch := self.machine.actions(self.clock.now):
            self._checks.coordinator_decided(self.machine.run, batch)
            for action in batch:
                self._do(action)
        self._checks.coordinator_rests(self.machine.run)

    def _do(self, action):
        match action:
            case actions.Send(link, message):
                end, encoder = self._links[link]
                end.send(encoder.encode(message))
            case actions.Close(link):
                self._links.pop(link)[0].close()
            case actions.Reduce():
                self.reducer.begin(action)
            case actions.EndAttempt():
                self.reducer.end()
            case actions.Log(_, text):
                self.clock.note(self.name, text)

    def _tick(self):
        again_at = self.machine.tick(self.clock.now, self.reducer.starved())
        self.after(max(again_at - self.clock.now, 0.001), self._tick)

    def _receive(self, link, decoder, data):
        message = decoder.decode(data)
        if isinstance(message, m.Contribute):
            self._checks.contribution_arrived(link)
        self.machine.receive(link, message, self.clock.now)

    def _disconnected(self, link):
        del self._links[link]
        self.machine.disconnected(link)

    def _report(self, order, event):
        self.machine.report(order, event, self.clock.now)

    def _name_of(self, link):
        seat = self.machine.run.roster.by_link.get(link)
        return seat.name if seat else None
