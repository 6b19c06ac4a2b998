"""A training loop on a node: lease, compute, `aggregate`, `missed`, and again."""

from gradnet.errors import (
    DisconnectedError,
    GradnetError,
    LayoutError,
    StepTimeoutError,
    TransferError,
)
from gradnet.tensors.layout import NOTHING
from tests.simulation.batches import places_in
from tests.simulation.calls import Calls

_STREAM_PHASES = {"state": "downloading state", "donation": "donating", "fetch": "fetching"}


class Peer(Calls):
    def __init__(self, world, hello, model):
        super().__init__(world, hello, model)
        self.layouts = list(world.layouts)
        """It uses the first, and changes over when that is refused."""
        self.forgetful_until = 0.0
        """Until then it doesn't call `missed`."""
        self.poisoned = self.finished = False
        self.extra_compute = self.time_away = 0.0
        self._pace = world.random.choice([0.1, 0.2, 0.3])
        self._loop = self._train()
        self._busy = False

    @property
    def phase(self):
        if any(stream.open for stream in self.paths.shares):
            step = self.world.coordinator.machine.run.steps.open
            return "downloading" if step and step.attempt and step.attempt.reduced else "uploading"
        if self.paths.probes:
            return "surveying"
        if self.doing != "taking a snapshot":
            for role, stream in self.streams.items():
                if stream.open:
                    return _STREAM_PHASES[role]
        return "redialling" if self.member and not self.member.connected else self.doing

    def leave(self):
        if self.member:
            self.member.fail(DisconnectedError("closed"))
            super().act()
        self.exit()

    def act(self):
        try:
            if not self._busy and (seconds := next(self._loop)) is not None:
                self._busy = True
                self.after(seconds, setattr, self, "_busy", False)
        except StopIteration:
            self.finished = True
            self.leave()
        except GradnetError as error:
            self.clock.note(self.name, repr(error))
            self.world.checks.peer_failed(self, error)
            self.leave()
        else:
            super().act()

    def _train(self):
        yield from self.connect()
        yield from self.missed()
        while not self.world.is_done(self.member.position):
            batch = yield from self._accumulate()
            empty = self.world.data_set and not batch.leases
            yield from self._try(self.aggregate(batch, NOTHING if empty else self.layouts[0]))
            if self.time_away:
                yield from self._go_away()
            if self.clock.now >= self.forgetful_until:
                yield from self._try(self.missed())
            else:
                self.hinder()

    def _try(self, call):
        """After a timeout, the refusal of that contribution may come from a later call."""
        try:
            yield from call
        except (LayoutError, TransferError, StepTimeoutError) as error:
            self.hinder()
            if isinstance(error, LayoutError):
                self.layouts.reverse()

    def _accumulate(self):
        world, began_at = self.world, self.clock.now
        weight, leases, finite = 0.0, (), True
        while True:
            lease = (yield from self.lease(world.data_set, 2)) if world.data_set else ()
            if world.data_set and not lease:
                break
            yield from self._compute()
            places = places_in(lease)
            if self.poisoned or world.bad_place in places:
                self.poisoned = False
                if lease and world.random.random() < 0.5:  # The caller notices.
                    world.checks.non_finite_places.update(places)
                    self.member.leases.release(lease, failed=True)
                    self.hinder()  # It reports no work, so several such batches outlast `timeout`.
                    continue
                finite = False
            leases += lease
            weight += len(places) or world.random.choice([0.0, 1.0, 2.0, 3.0])
            if (yield from self.ready(weight)):
                break
        return world.checks.new_batch(self, weight, leases, finite, began_at)

    def _compute(self):
        self.doing = "computing"
        seconds = self.world.random.uniform(0.02, self._pace) + self.extra_compute
        if self.extra_compute:
            self.hinder(seconds)
        self.extra_compute = 0.0
        yield seconds

    def _go_away(self):
        self.doing, seconds, self.time_away = "away", self.time_away, 0.0
        self.hinder(seconds)
        self.member.set_away(True)
        yield seconds
        self.member.set_away(False)
