"""A training loop on a node: compute, `aggregate`, perhaps `missed`, and again."""

from gradnet.errors import DisconnectedError, GradnetError, LayoutError, TransferError
from tests.simulation.batches import payload_of
from tests.simulation.node import Node


class Peer(Node):
    def __init__(self, world, name, from_step):
        super().__init__(world, name, from_step)
        self.doing = "joining"
        self.calls_missed = world.random.random() < 0.8
        self.hindered_until = -1.0
        """When the last fault that hit this peer ended. Until then little is promised to it."""
        self.layouts = list(world.layouts)
        """It uses the first, and changes over when that is refused."""
        self.poisoned = False
        self.extra_compute = 0.0
        self._pace = world.random.choice([0.02, 0.1, 0.2])

    @property
    def phase(self):
        """Where in a step the peer is."""
        if self.stream and self.stream.open:
            return "downloading" if self.world.coordinator.reducer.reduced else "uploading"
        return "fetching" if self.fetch and self.fetch.open else self.doing

    def hinder(self, seconds=0.0):
        self.hindered_until = max(self.hindered_until, self.clock.now + seconds)

    def joined(self):
        self.world.checks.peer_joined(self)
        self._catch_up()

    def leave(self):
        if self.member:
            self.member.fail(DisconnectedError("closed"))
            super().act()
        self.exit()

    def quit(self, error):
        self.clock.note(self.name, error)
        self.world.checks.peer_failed(self, error)
        self.leave()

    def give_up_waiting(self):
        """The caller's own timeout expires, and it goes on to the next batch."""
        if self.doing == "aggregating":
            self._compute()

    def act(self):
        try:
            while self._serve_caller():
                pass
        except (LayoutError, TransferError) as error:
            if isinstance(error, LayoutError):
                self.layouts.reverse()
            self._compute()
        except GradnetError as error:
            self.quit(error)
            return
        super().act()

    def _serve_caller(self):
        """Return whether the caller got a result."""
        if self.doing == "catching up" and self.member.caught_up:
            self._compute()
        if self.doing not in ("aggregating", "catching up") or not (taken := self.member.take()):
            return False
        self.world.checks.result_handed(self, *taken)
        self._catch_up()
        return True

    def _catch_up(self):
        if self.calls_missed:
            self.doing = "catching up"
        else:
            self._compute()

    def _compute(self):
        self.doing = "computing"
        seconds = self.world.random.uniform(0, self._pace) + self.extra_compute
        if self.extra_compute or not self.calls_missed:
            self.hinder(seconds)
        self.extra_compute = 0.0
        self.after(seconds, self._aggregate)

    def _aggregate(self):
        self.doing = "aggregating"
        weight = self.world.random.choice([0.0, 1.0, 8.0, 32.0, 100.0])
        batch = self.world.checks.new_batch(self, weight, finite=not self.poisoned)
        self.poisoned = False
        data = None if self.world.streamed else payload_of([batch.number])
        if self.member.contribute(weight, self.layouts[0], data, {}):
            self.offered = batch
