"""One seed's world. Start reading at `World.run`.

A world has a storm, in which faults strike, and then a calm, in which the run must recover and end.
"""

import gc
import itertools
import math
import random
import time
import traceback
from collections import Counter, defaultdict
from dataclasses import replace

from gradnet.settings.models import CoordinatorConfig
from gradnet.transport.headers import HeaderKind
from tests.simulation import faults
from tests.simulation.arithmetic import NAMES, choose_settings
from tests.simulation.checks import Checks
from tests.simulation.loop import Clock, Process
from tests.simulation.network import Network
from tests.simulation.nodes import Coordinator, DedicatedReducer
from tests.simulation.patches import patched
from tests.simulation.peers import Model, Peer

STORM_SECONDS = 2.5
RECOVERY_SECONDS = 30.0


def try_seeds(seeds):
    """Return a count of each situation, the reason for each failing seed, and the CPU seconds."""
    seen, failures, began = Counter(), {}, time.process_time()
    with patched():
        for seed in seeds:
            try:
                seen.update(World(seed).run().seen)
            except Exception as error:
                where = traceback.extract_tb(error.__traceback__)[-1].name
                failures[seed] = f"{type(error).__name__} in {where}: {error}".splitlines()[0]
    return seen, failures, time.process_time() - began


class World:
    """The nodes, settings and faults that one seed chooses."""

    def __init__(self, seed):
        self.seed = seed
        self.random = random.Random(seed)
        self.clock = Clock()
        self.seen = Counter()
        """The situations that came up, to show that the seeds reach them."""
        self.numbers = itertools.count(1)
        self.peers, self.coordinator, self._reducers = [], None, []
        self.job, self.tensor_names = "first", ["w", "v"]
        self.traps = defaultdict(list)
        """By phase, what happens to the next nodes that reach it."""
        self.damages = []
        """Kinds of stream. For each entry, one bit will be flipped on a stream of that kind."""
        self._process = Process(self.clock, self.random)
        self._goal = None  # Peers finish at this epoch or at this step.
        self._calm_at = 0.0
        self._choose_features()
        self.network = Network(self)
        self.checks = Checks(self)
        self.coordinator = Coordinator(self)
        self.config = self._choose_config()
        self.faults = faults.choose(self)
        self.struck = False
        """Whether any fault has struck yet."""

    def _choose_features(self):
        choose, chance = self.random.choice, self.random.random
        self.sharded = sharded = self.seed % 2 == 1
        """Peers may listen, and there may be dedicated reducers."""
        self.harmless = chance() < (0.1 if sharded else 0.2)
        """All peers start together, and the only fault is one of the coordinator's."""
        self.size = choose([2, 2, 2, 2, 3, 3, 3, 4] if sharded else [1, 2, 2, 2, 2, 3, 3, 4])
        """How many peers a supervisor keeps alive."""
        self.stateful = choose([[True]] * 3 + [[False], [True, False]] + sharded * [[False]])
        """Whether a new peer has `state=` is drawn from these."""
        self.large = sharded or choose([False, False, True])
        """Whether gradients are too large for a control message."""
        self.values = 150 if self.large else 16
        self.samples = choose([None, 4 * self.size + choose([0, 1, 5])])
        """The size of the data set, if peers lease their samples."""
        self.bad_place = choose([None, None, self.random.randrange(12)])
        """The place in the data of a sample that always gives a non-finite gradient."""
        self.journal = choose([None, [], []])
        """The records on the coordinator's disk, or `None` if it keeps no journal."""
        self.encoded = chance() < 0.1
        """Whether control messages travel as bytes. Otherwise they stay objects."""
        self.proxied = chance() < 0.05
        """Whether only WebSockets get through to the coordinator."""
        self.evaluating = self.seed % 5 == 0
        """Whether peers call `average` after every third step."""
        self.overlapping = self.large and self.seed % 3 == 0
        """Whether peers send their gradients while they compute, as the PyTorch wrapper does."""
        self.machines = choose([2, 200, 200, 200])
        self.listening = choose([0.0, 0.5, 0.8, 1.0, 1.0]) if sharded else 0.0
        """The chance that a peer listens."""
        self.stating_bandwidth = choose([0.0, 0.5] + [1.0] * 7) if sharded else 0.0
        """The chance that a node states its bandwidth, so that it need not be measured."""
        self.dedicated = choose([0, 0, 1, 2] if self.listening else [1, 2]) if sharded else 0
        """How many dedicated reducers the supervisor keeps alive."""

    def _choose_config(self):
        choose = self.random.choice
        return CoordinatorConfig(
            min_peers=min(self.size, choose([1, 1, 1, 2, 3])),
            start_peers=self.size if self.harmless else choose([1, self.size]),
            timeout=choose([1.0, 1.5]),
            heartbeat_timeout=choose([1.0, 1.5]),
            retain_steps=choose([2, 4, 1000]),
            target_weight=choose([None, None, 2.0 * self.size + 1]),
            catch_up_timeout=choose([1.5, 300.0]),
            drift_steps=choose([None, 1, 3]),
            bandwidth=self.coordinator.stated_bandwidth(),
            state_dir=None if self.journal is None else "/nonexistent",
            **choose_settings(self.random, self.values),
        )

    @property
    def streamed(self):
        return self.large or self.config.compression != "none"

    @property
    def living(self):
        return [peer for peer in self.peers if peer.alive]

    @property
    def reducers(self):
        """The dedicated reducers that are alive."""
        return [reducer for reducer in self._reducers if reducer.alive]

    def is_done(self, api):
        return self._goal and (api.epoch >= self._goal[0] or api.step >= self._goal[1])

    def after(self, seconds, function, *arguments):
        self._process.call_later(seconds, function, *arguments)

    def disturb(self, seconds):
        """Note that the calm begins no sooner than `seconds` from now."""
        self._calm_at = max(self._calm_at, self.clock.now + seconds)

    def add_peer(self, name=None, afresh=False):
        """Start a peer: from scratch, or from a checkpoint, perhaps under a name used before."""
        choose, checkpoints = self.random.choice, self.checks.checkpoints
        if name:
            self.checks.namesakes.add(name)
        name = name or choose(sorted(set(NAMES) - {peer.name for peer in self.living}))
        stateful, from_step, position = choose(self.stateful), None, None
        # Without `state=` nothing would make them start alike.
        model = Model(choose([1, 1, 2, 3]) if all(self.stateful) else 1)
        if not stateful and not afresh:
            from_step = choose([None, "latest", "latest"])
        if checkpoints and not afresh and not from_step and choose([False, True]):
            model, position = choose(checkpoints[-6:])
        model = replace(model) if stateful else None
        self.peers.append(Peer(self, name, model, from_step=from_step, position=position))

    def add_reducer(self, name=None):
        if name:
            self.checks.namesakes.add(name)
        self._reducers.append(DedicatedReducer(self, name or f"r{next(self.numbers)}"))

    def check_report_soon(self):
        """Check the coordinator's report. Doing so after every event would take too long."""
        self.after(self.random.uniform(0.0, 0.2), lambda: self.coordinator.check_report())

    def restart_coordinator(self):
        def start():
            if self.coordinator.running:  # It is still saying goodbye.
                self.after(0.05, start)
            else:
                self.coordinator = Coordinator(self)

        self.after(self.random.uniform(0.01, 0.8), start)

    def perhaps_damage(self, end, segment):
        if end.kind in self.damages and self.random.random() < 0.5:
            kind = HeaderKind(end.kind)
            self.damages.remove(kind)
            self.clock.note(end.host.name, f"FAULT a byte of {kind.name} is damaged")
            self.seen.update(["damaged", ("damaged", kind.name)])
            segment[self.random.randrange(len(segment))] ^= 1 << self.random.randrange(8)
            if kind not in (HeaderKind.EXCHANGE, HeaderKind.SHARE):  # These must cost no batch.
                (end if end.dialled else end.other).host.hinder(0.3)

    def run(self):
        """Run the world to its end, inside `patched`. Raises if a promise is broken."""
        collecting = gc.isenabled()
        gc.disable()  # Finalizers would run at other moments in each process.
        try:
            self._storm()
            self._recover()
            self._finish()
            if self.random.random() < 0.1:
                self._next_job()
            self.clock.check_tasks()
        finally:
            self.clock.unwind()
            if collecting:
                gc.enable()
        return self

    def _storm(self):
        """Start the peers, and let each fault strike at a random time."""
        for _ in range(self.size):
            self.add_peer(afresh=True)
        self._supervise()
        if self.sharded and self.random.random() < 0.6:  # Else probing takes most of the storm.
            self._until(lambda: self.checks.chain.last, "the run starts")
        for fault in self.faults:
            self.after(self.random.uniform(0.001, STORM_SECONDS), self._strike, fault)
        self.disturb(STORM_SECONDS)
        self.clock.run_for(STORM_SECONDS)

    def _recover(self):
        """Call off the faults that are still to come, and wait for every peer to take part."""
        self.traps.clear()
        self.damages.clear()
        self.coordinator.out_of_memory = False
        for peer in self.peers:
            peer.extra_compute, peer.time_away, peer.poisoned, peer.timeout = 0.0, 0.0, False, None
        self._until(self._all_take_part, "the run goes on once the faults stop")

    def _finish(self):
        """Have the peers stop a little further on, where all must agree."""
        peers, before = self.living, self.checks.chain.last.commit
        latest = before.position
        steps = self.random.choice([1, 1, math.inf if self.samples else 2])
        self._goal = (latest.epoch + 1, latest.step + steps)
        self.checks.calm_since = self.clock.now
        self._until(lambda: not any(peer.running for peer in peers), "the run ends")
        assert all(peer.finished for peer in peers), "all peers reach the end"
        assert len({peer.stands_at for peer in peers}) == 1, "all peers end at one position"
        states = {(peer.model.number, peer.model.drift) for peer in peers if peer.model}
        assert len(states) <= 1, "all peers end with one state"
        leaders = sum(peer.api.is_leader for peer in peers)
        # A skipped step appoints no successor to a leader that has gone.
        vacant = peers != self.peers and before.skipped and self.checks.chain.last.commit.skipped
        assert leaders == 1 or (vacant and not leaders), "one peer ends as the leader"

    def _next_job(self):
        """Start another job, with other tensors, on the same coordinator."""
        before, self._goal = self.checks.chain.last, (math.inf, math.inf)
        self._until(lambda: not self.coordinator.daemon.stats().members, "all peers leave")
        self.stateful, self.job, self.tensor_names = self.stateful[:1], "second", ["v", "w"]
        for _ in range(self.size):
            self.add_peer(afresh=True)
        self._until(lambda: self.checks.chain.last is not before, "the next job starts")
        last = self.checks.chain.last
        assert last.run_id != before.run_id, "the next job has a run of its own"
        assert last.commit.step == last.commit.totals.committed, "a new run starts at step 1"
        self.seen["next job"] += 1

    def _all_take_part(self):
        """Whether each peer is in a step with a batch begun after its last fault, and all agree."""
        living, included = self.living, self.checks.last_included
        calm_since = max([self._calm_at, *(peer.hindered_until for peer in living)])
        if not (
            len(living) >= self.size
            and all(peer in included and included[peer].began_at > calm_since for peer in living)
            and len({peer.name for peer in living}) == len(living)  # Else one is yet to be told.
            and len({peer.model.drift for peer in living if peer.model}) <= 1
        ):
            return False
        self.coordinator.pending_death = None
        return self.coordinator.alive

    def _until(self, condition, promise):
        deadline = self.clock.now + RECOVERY_SECONDS
        while not condition():
            assert self.clock.now < deadline, promise
            self.clock.run_for(0.05)

    def _strike(self, fault):
        """Hit one of the peers that have dialled the coordinator."""
        if living := [peer for peer in self.living if peer.control]:
            # By phase first, or the short phases would hardly ever be hit.
            phase = self.random.choice(sorted({peer.phase for peer in living}))
            peer = self.random.choice([peer for peer in living if peer.phase == phase])
            self.clock.note(peer.name, f"FAULT {fault.__name__} while {phase}")
            self.struck = True
            fault(self, peer)

    def _supervise(self):
        """Replace the nodes that have died, again and again until the world is ending."""
        if self._goal is None:
            for _ in range(self.size - len(self.living)):
                self.add_peer()
            if len(self.reducers) < self.dedicated:
                self.add_reducer()
            self.coordinator.check_report()
            self.after(self.random.uniform(0.2, 0.8), self._supervise)
