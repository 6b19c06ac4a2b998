"""Where each process runs, how wide its link is, and whom it can dial."""

import itertools
import math
from typing import NamedTuple

from gradnet.protocol.traffic import Contact

_RATES = [1e6, 1e6, 1e6, 1e6, 2e5, 1e7]


class Site(NamedTuple):
    machine: int
    rate: float
    contact: Contact


class Topology:
    def __init__(self, world, meshed):
        choose = world.random.choice
        self.listening = choose([0.0, 0.5, 0.8, 1.0, 1.0]) if meshed else 0.0
        """The chance that a peer listens."""
        self.spares = choose([0, 0, 1, 2] if self.listening else [1, 2]) if meshed else 0
        self._stating = choose([0.0, 0.5, 1.0, 1.0]) if meshed else 0.0
        self._firewalled = choose([0.0, 0.0, 0.2]) if meshed else 0.0
        self._machines = choose([2, 200, 200, 200])
        self._world = world
        self._ports = itertools.count(1)
        self._listeners = {}  # By port.
        self._blocks = {}  # By caller and callee: how the path fails, and until when.
        self.coordinator = self.place(None, listens=False)

    def place(self, process, listens):
        random, address = self._world.random, None
        machine, rate = random.randrange(self._machines), random.choice(_RATES)
        if listens:
            port = next(self._ports)
            self._listeners[port] = process
            if random.random() < self._firewalled / 2:
                port = random.randint(1, port + 1)  # It claims another's address, or nobody's.
            address = (random.choice(["0.0.0.0", f"10.0.0.{machine}"]), port)
        stated = rate if random.random() < self._stating else None
        return Site(machine, rate, Contact(address, stated, None, str(machine)))

    def at(self, route):
        return self._listeners.get(route.port) if route.port else self._world.coordinator

    def block(self, caller, callee, refused, seconds):
        """Fail new connections for a while, and those that are open."""
        self._blocks[caller, callee] = (refused, caller.clock.now + seconds)
        for end in list(caller.connections.values()):
            if end.other.process is callee:
                end.reset() if refused else end.stall(seconds)

    def dial(self, caller, route, accept, *request):
        """Connect to the method called `accept` of whoever has the address of `route`."""
        random, callee, now = self._world.random, self.at(route), caller.clock.now
        if (caller, callee) not in self._blocks:
            for_good = random.random() < self._firewalled
            self._blocks[caller, callee] = (random.random() < 0.5, math.inf if for_good else 0.0)
        refused, until = self._blocks[caller, callee] if callee else (True, math.inf)
        network = self._world.network
        if now < until and refused:
            return network.connect(caller, caller, lambda end: end.close())
        return network.connect(caller, callee, getattr(callee, accept), *request, not_before=until)
