"""Simulated time, processes and connections. All chance comes from one seeded generator."""

import heapq
import itertools
from collections import deque


class Clock:
    def __init__(self):
        self.now = 0.0
        self.trace = []
        """What has happened, to explain a failure."""
        self._events = []
        self._order = itertools.count()

    def at(self, time, call, *arguments):
        heapq.heappush(self._events, (time, next(self._order), call, arguments))

    def step(self):
        self.now, _, call, arguments = heapq.heappop(self._events)
        call(*arguments)

    def note(self, who, what):
        self.trace.append((self.now, who, what))


class Process:
    """Runs one callback at a time, then `act`. Frozen, it runs them later; dead, never."""

    def __init__(self, clock, name):
        self.clock = clock
        self.name = name
        self.alive = True
        self.connections = {}
        self.cut_off_until = 0.0
        self._thaws_at = 0.0
        self._held = deque()

    def act(self):
        """Carry out what the process's state machine asks for."""
        raise NotImplementedError

    def after(self, seconds, call, *arguments):
        self.clock.at(self.clock.now + seconds, self.run, call, *arguments)

    def run(self, call, *arguments):
        if self._held or self.clock.now < self._thaws_at:
            self._held.append((call, arguments))
            self._drain()
        elif self.alive:
            call(*arguments)
            if self.alive:
                self.act()

    def freeze(self, seconds):
        self._thaws_at = max(self._thaws_at, self.clock.now + seconds)
        self.clock.at(self._thaws_at, self._drain)

    def exit(self, abruptly=False):
        """Stop for good. Its sockets close after what was sent, or `abruptly` without it."""
        self.alive = False
        for end in list(self.connections.values()):
            end.reset() if abruptly else end.close()

    def _drain(self):
        while self._held and self.alive and self.clock.now >= self._thaws_at:
            call, arguments = self._held.popleft()
            call(*arguments)
            if self.alive:
                self.act()


class End:
    """One end of a connection. What it sends arrives in order, each after a random delay.

    Its process sets `on_data(item)` and `on_close()`.
    """

    def __init__(self, network, process):
        self.number = next(network.numbers)
        self.process = process
        self.other = None
        self.open = True
        self.on_data = self.on_close = lambda *_: None
        self._network = network
        self._free_at = 0.0
        self._broken = False
        process.connections[self.number] = self

    def send(self, item):
        if self.open:
            self._carry(self.other._receive, item)

    def close(self):
        if self.open:
            self.open = False
            del self.process.connections[self.number]
            self._carry(self.other._closed)

    def stall(self, seconds):
        """Hold up what either end sends from now on."""
        for end in (self, self.other):
            end._free_at = max(end._free_at, self.process.clock.now + seconds)

    def go_deaf(self):
        """Lose whatever the other end sends, without a word to either."""
        self._broken = True

    def reset(self):
        """Lose what is in flight. Each end finds out in its own time."""
        for end in (self, self.other):
            end._broken = True
            end.process.after(self._network.delay(), end._closed)

    def _carry(self, call, *arguments):
        ours, theirs = self.process, self.other.process
        leaves_at = max(ours.clock.now, ours.cut_off_until, theirs.cut_off_until)
        self._free_at = max(self._free_at, leaves_at + self._network.delay())
        ours.clock.at(self._free_at, theirs.run, call, *arguments)

    def _receive(self, item):
        if self.open and not self._broken:
            self.on_data(item)

    def _closed(self):
        if self.open:
            self.close()
            self.on_close()


class Network:
    def __init__(self, random, longest_delay):
        self.numbers = itertools.count()
        self._random = random.random
        self._longest_delay = longest_delay

    def delay(self):
        return (0.05 + 0.95 * self._random()) * self._longest_delay

    def connect(self, client, server, accept, *request, not_before=0.0):
        """Return the client's end. The server is called with `accept(its_end, *request)`."""
        ours, theirs = End(self, client), End(self, server)
        ours.other, theirs.other = theirs, ours
        if not_before:
            ours.stall(not_before - client.clock.now)
        if server.alive or not_before > client.clock.now:
            ours._carry(accept, theirs, *request)
        else:
            ours.reset()
        return ours
