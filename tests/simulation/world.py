"""One seed's world: a storm of faults, then a calm in which the run must recover and end."""

import itertools
import math
import random
from collections import defaultdict
from dataclasses import replace

from gradnet.protocol import messages as m
from gradnet.protocol.fields import DataSet
from gradnet.protocol.jobs import derived_job
from gradnet.settings.models import CoordinatorConfig
from tests.protocol.scene import Journal
from tests.simulation.batches import LARGE_LAYOUTS, SMALL_LAYOUTS, Model, payload_of
from tests.simulation.checks import Checks
from tests.simulation.coordinator import Coordinator
from tests.simulation.faults import FAULTS, HARMLESS
from tests.simulation.mesh_faults import MESH_FAULTS
from tests.simulation.network import Clock, Network
from tests.simulation.peer import Peer
from tests.simulation.spare import DedicatedReducer
from tests.simulation.stranger import Stranger
from tests.simulation.topology import Topology

STORM_SECONDS = 2.5
RECOVERY_SECONDS = 30.0
_MAX_EVENTS = 100_000


class World:
    def __init__(self, seed):
        self.seed = seed
        self.random = random.Random(seed)
        choose = self.random.choice
        self.harmless = self.random.random() < (0.1 if seed % 2 else 0.2)
        """All peers start together, and the only fault is one of the coordinator's."""
        self.meshed = seed % 2 == 1
        """Peers may listen, and there may be dedicated reducers."""
        self.topology = Topology(self, self.meshed)
        self.size = choose([2, 3, 3, 4] if self.meshed else [1, 2, 2, 3, 3, 4])
        """How many peers a supervisor keeps alive."""
        self.config = CoordinatorConfig(
            min_peers=min(self.size, choose([1, 1, 1, 2, 3])),
            start_peers=self.size if self.harmless else choose([1, self.size]),
            timeout=choose([1.0, 1.5]),
            heartbeat_timeout=choose([1.0, 1.5]),
            retain_steps=choose([2, 4, 1000]),
            target_weight=choose([None, None, 2.0 * self.size + 1]),
            catch_up_timeout=choose([1.5, 300.0]),
            drift_steps=choose([None, 1, 3]),
            bandwidth=(rate := self.topology.coordinator.contact.rate) and 8 * rate,
        )
        self.stateful = choose(
            [[True], [True], [True], [False], [True, False]] + self.meshed * [[False]]
        )
        self.streamed = self.meshed or choose([False, False, True])
        self.encoded = self.random.random() < 0.1
        self.layouts = LARGE_LAYOUTS if self.streamed else SMALL_LAYOUTS
        self.data_set = choose([None, DataSet(4 * self.size + choose([0, 1, 5]), 0)])
        self.bad_place = choose([None, None, self.random.randrange(12)])
        self.journal = choose([None, *[Journal(self.config.retain_steps)] * 2])
        self.clock = Clock()
        self.network = Network(self.random, longest_delay=choose([0.02, 0.05]))
        self.job = derived_job({"the model": "first"})
        self.peers = []
        self.traps = defaultdict(list)
        """By phase, what happens to the next reducers that reach it."""
        self.damages = 0
        """So many of the next shares of results are changed on their way."""
        self._dedicated = []
        self.checks = Checks(self)
        self._numbers = itertools.count(1)
        self._events = 0
        self._goal = None
        self._calm_at = 0.0
        self.coordinator = Coordinator(self)

    @property
    def living(self):
        return [peer for peer in self.peers if peer.alive]

    @property
    def spares(self):
        return [spare for spare in self._dedicated if spare.alive]

    def new_run_id(self):
        return f"run-{next(self._numbers)}"

    def is_done(self, position):
        return self._goal is not None and self._progress(position) >= self._goal

    def add_peer(self, name=None, afresh=False):
        """Start a peer: from scratch, or from a checkpoint, perhaps under a name used before."""
        choose, names = self.random.choice, {peer.name for peer in self.living}
        if name:
            self.checks.namesakes.add(name)
        name = name or choose(sorted(set("abcdefg") - names))
        stateful, from_step, position, lineage = choose(self.stateful), None, None, ()
        # Without `state=` nothing would make them start alike.
        model = Model(choose([1, 1, 2, 3]) if all(self.stateful) else 1)
        if not stateful and not afresh:
            from_step = choose([None, "latest", "latest"])
        if self.checks.checkpoints and not afresh and not from_step and choose([False, True]):
            model, position, lineage = choose(self.checks.checkpoints[-6:])
        hello = m.Hello(name, from_step, m.VERSION, f"i{next(self._numbers)}", stateful, position)
        hello = replace(hello, job=self.job, lineage=lineage)
        self.peers.append(Peer(self, hello, model if stateful else None))

    def add_stranger(self, name):
        Stranger(self, name, f"i{next(self._numbers)}")

    def add_spare(self, name=None):
        if name:
            self.checks.namesakes.add(name)
        self._dedicated.append(DedicatedReducer(self, name or f"r{next(self._numbers)}"))

    def perhaps_damaged(self, payload):
        if not self.damages:
            return payload
        self.damages -= 1
        self.checks.seen["damaged"] += 1
        return payload_of([self.random.getrandbits(32)])

    def disturb(self, seconds):
        self._calm_at = max(self._calm_at, self.clock.now + seconds)

    def restart_coordinator(self):
        def start():
            self.coordinator = Coordinator(self)

        self.clock.at(self.clock.now + self.random.uniform(0.01, 0.8), start)

    def run(self):
        """Raises if a promise is broken, with the way to repeat it in a note."""
        try:
            for _ in range(self.size):
                self.add_peer(afresh=True)
            self._supervise()
            self._storm()
            self._recover()
            self._finish()
            if self.random.random() < 0.2:
                self._next_job()
        except Exception as error:
            error.add_note(f"To repeat: python -m tests.simulation --seed {self.seed}")
            raise
        return self

    def _storm(self):
        if self.meshed and self.random.random() < 0.6:  # Else surveys would take most of it.
            self._until(lambda: self.checks.chain.last, "the run starts")
        began_at = self.clock.now
        self.disturb(STORM_SECONDS)
        if self.harmless:
            faults = [self.random.choice(HARMLESS)]
        else:
            kinds = self.random.sample(FAULTS, self.random.randint(2, 10)) + HARMLESS[:1]
            faults = self.random.choices(kinds, k=self.random.randint(2, 12))
            faults += self.random.choices(MESH_FAULTS, k=self.meshed * self.random.randint(2, 8))
            if self.meshed and self.random.random() < 0.4:  # Nothing else then excuses a loss.
                faults = [fault for fault in faults if fault in MESH_FAULTS]
        for fault in faults:
            self.clock.at(began_at + self.random.uniform(0.001, STORM_SECONDS), self._strike, fault)
        self._until(lambda: self.clock.now >= began_at + STORM_SECONDS, "time passes")

    def _recover(self):
        self.traps.clear()
        self.damages = 0
        self.coordinator.reducer.out_of_memory = False
        for peer in self.peers:
            peer.extra_compute, peer.time_away, peer.poisoned = 0.0, 0.0, False
        self._until(self._all_take_part, "the run goes on once the faults stop")

    def _finish(self):
        peers = self.living
        latest = self.checks.chain.last.delivery.commit.position
        self._goal = self._progress(latest) + (1 if self.data_set else 2)
        self.checks.calm_since = self.clock.now
        self._until(lambda: not self.living, "the run ends")
        ends = {peer.member.position for peer in peers if peer.finished}
        assert all(peer.finished for peer in peers), "all reach the end"
        assert len(ends) == 1, "all end at one position"
        assert len({peer.model[:2] for peer in peers if peer.model}) <= 1, "all end with one state"

    def _next_job(self):
        """Other tensors, on the same coordinator."""
        before, self.layouts, self._goal = self.checks.chain.last, self.layouts[::-1], math.inf
        self._until(lambda: not self.coordinator.machine.run.members, "all have left")
        self.stateful, self.job = self.stateful[:1], derived_job({"the model": "second"})
        for _ in range(self.size):
            self.add_peer(afresh=True)
        self._until(lambda: self.checks.chain.last is not before, "the next job starts")
        last = self.checks.chain.last
        commit = last.delivery.commit
        assert last.run_id != before.run_id, "a new run"
        assert commit.step == commit.totals.committed, "a new run starts at step 1"
        self.checks.seen["next job"] += 1

    def _all_take_part(self):
        """Whether each peer is in a step with a batch begun after its last fault, and all agree."""
        living, included = self.living, self.checks.last_included
        calm_since = max([self._calm_at, *(peer.hindered_until for peer in living)])
        return (
            len(living) >= self.size
            and len({peer.name for peer in living}) == len(living)  # Else one is yet to be told.
            and all(peer in included and included[peer].began_at > calm_since for peer in living)
            and len({peer.model.drift for peer in living if peer.model}) <= 1
            and self.coordinator.spare()
        )

    def _until(self, condition, promise):
        clock, deadline = self.clock, self.clock.now + RECOVERY_SECONDS
        while not condition():
            assert clock.now < deadline, promise
            look_at = clock.now + 0.05
            while clock.now < look_at:
                self._events += 1
                assert self._events < _MAX_EVENTS, "nothing spins"
                clock.step()

    def _progress(self, position):
        return position.epoch if self.data_set else position.step

    def _strike(self, fault):
        if living := [peer for peer in self.living if peer.control]:
            # By phase first, or the short phases would hardly ever be hit.
            phase = self.random.choice(sorted({peer.phase for peer in living}))
            peer = self.random.choice([peer for peer in living if peer.phase == phase])
            self.clock.note(peer.name, f"FAULT {fault.__name__} while {phase}")
            fault(self, peer)

    def _supervise(self):
        if self._goal is None:
            for _ in range(self.size - len(self.living)):
                self.add_peer()
            if len(self.spares) < self.topology.spares:
                self.add_spare()
            self.checks.check_statistics(self.coordinator.machine.run)
            self.clock.at(self.clock.now + self.random.uniform(0.2, 0.8), self._supervise)
