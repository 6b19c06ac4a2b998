"""One seed's world: a storm of faults, then a calm in which the run must go on."""

import itertools
import random

from gradnet.config import CoordinatorConfig
from tests.simulation.batches import LARGE_LAYOUTS, SMALL_LAYOUTS
from tests.simulation.checks import Checks
from tests.simulation.coordinator import Coordinator
from tests.simulation.faults import FAULTS
from tests.simulation.network import Clock, Network
from tests.simulation.peer import Peer

STORM_SECONDS = 3.0
RECOVERY_SECONDS = 15.0
_MAX_EVENTS = 100_000


class World:
    def __init__(self, seed):
        self.seed = seed
        self.random = random.Random(seed)
        choose = self.random.choice
        self.size = choose([1, 2, 3, 3, 4])
        """How many peers a supervisor keeps alive."""
        self.config = CoordinatorConfig(
            min_peers=min(self.size, choose([1, 1, 2, 3])),
            start_peers=choose([1, self.size]),
            timeout=choose([0.7, 1.0]),
            heartbeat_timeout=choose([0.8, 1.5]),
            retain_steps=choose([2, 5, 1000]),
        )
        self.streamed = choose([False, True, True])
        self.layouts = LARGE_LAYOUTS if self.streamed else SMALL_LAYOUTS
        self.clock = Clock()
        self.network = Network(self.random, longest_delay=choose([0.02, 0.05]))
        self.checks = Checks(self.clock, self.config)
        self.coordinator = Coordinator(self)
        self.peers = []
        self._events = itertools.count()

    @property
    def living(self):
        return [peer for peer in self.peers if peer.alive]

    def add_peer(self, name=None, from_step=None):
        """Start a peer. By default it is new, or comes back from where one that died stood."""
        if name is None:
            name = self.random.choice(sorted(set("abcdefghijkl") - {p.name for p in self.living}))
            stood = [p.member.handed + 1 for p in self.peers if p.member and not p.alive]
            from_step = self.random.choice([None, "latest", "latest", *stood[-1:]])
        self.peers.append(Peer(self, name, from_step))

    def run(self):
        """Raises if a promise is broken, with the seed and the last events in a note."""
        try:
            self._supervise()
            self._storm()
            self._calm()
        except Exception as error:
            lines = [f"{time:7.3f} {who}: {what}"[:150] for time, who, what in self.clock.trace]
            error.add_note("\n".join([*lines, f"To repeat: SIMULATION_SEEDS={self.seed}"]))
            raise
        return self

    def _storm(self):
        faults = self.random.sample(FAULTS, self.random.randint(2, len(FAULTS)))
        for _ in range(self.random.randint(3, 20)):
            time = self.random.uniform(0, STORM_SECONDS)
            self.clock.at(time, self._strike, self.random.choice(faults))
        while self.clock.now < STORM_SECONDS:
            self._step()

    def _calm(self):
        """Wait for a step that holds a fresh batch of every living peer."""
        deadline = self.clock.now + RECOVERY_SECONDS
        while not self._all_take_part():
            assert self.clock.now < deadline, "the run goes on once the faults stop"
            for peer in self.peers:
                peer.calls_missed = True  # One that never does may stay behind for good.
            results = len(self.checks.results)
            while len(self.checks.results) == results and self.clock.now < deadline:
                self._step()

    def _all_take_part(self):
        last = [self.checks.last_included.get(peer) for peer in self.living]
        fresh = all(batch and batch.began_at > STORM_SECONDS for batch in last)
        return fresh and len(last) >= self.size and len({batch.step for batch in last}) == 1

    def _step(self):
        assert next(self._events) < _MAX_EVENTS, "nothing spins"
        self.clock.step()

    def _strike(self, fault):
        if living := self.living:
            # By phase first, or the short phases would hardly ever be hit.
            phase = self.random.choice(sorted({peer.phase for peer in living}))
            peer = self.random.choice([peer for peer in living if peer.phase == phase])
            self.clock.note(peer.name, f"FAULT {fault.__name__} while {phase}")
            self.checks.seen[fault.__name__, phase] += 1
            fault(self, peer)

    def _supervise(self):
        for _ in range(self.size - len(self.living)):
            self.add_peer()
        self.clock.at(self.clock.now + self.random.uniform(0.1, 0.6), self._supervise)
