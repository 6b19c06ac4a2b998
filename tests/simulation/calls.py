"""A caller's requests, as `gradnet/peer/calls.py` makes them.

Each is a generator. It yields `None` to wait for the node's next event, or seconds to spend.
"""

from gradnet.errors import StepTimeoutError
from gradnet.tensors.layout import NOTHING
from tests.simulation.batches import payload_of
from tests.simulation.node import Node


class Calls(Node):
    def __init__(self, world, hello, model):
        super().__init__(world, hello)
        self.model = model
        """`None` for a peer without `state=`."""
        self.doing = "joining"
        self.impatient = False
        """Whether the caller's own timeout has expired."""

    def connect(self):
        while not self.member:
            if self.refusal:
                raise self.refusal
            yield
        self.world.checks.peer_joined(self)

    def aggregate(self, batch, layout):
        member, sync, sketch = self.member, self.member.state_transfer, None
        self.doing, self.impatient = "aggregating", False
        if member.wants_sketch:
            sketch = self.model.sketch()
            yield self.world.network.delay()
        data = (
            b""
            if layout == NOTHING
            else None
            if self.world.streamed
            else payload_of([batch.number])
        )
        if member.contribute(batch.weight, layout, data, {}, batch.leases, sketch):
            self.offered = batch
        while not self.impatient:
            loaded = False
            while sync.donations or sync.payload is not None:
                loaded |= yield from self._donate() if sync.donations else self._load()
            if loaded:
                return
            sync.ask()
            if self._apply(member.take(layout)):
                return
            yield
        raise StepTimeoutError("the caller gave up")

    def missed(self):
        self.doing = "catching up"
        while not self.member.caught_up:
            if not self._apply(self.member.take()):
                yield

    def ready(self, weight):
        self.member.accumulated(weight)
        while (verdict := self.member.should_hand_in) is None:
            yield
        return verdict

    def lease(self, data_set, size):
        """The lease in a tuple, or an empty one."""
        member = self.member
        self.doing = "leasing"
        member.leases.begin()
        while not member.error:
            if places := member.leases.take(data_set, size, may_ask=member.connected):
                return (places,) if places[0] < places[1] else ()
            yield
        raise member.error

    def _apply(self, taken):
        if taken:
            delivery, included = taken
            if self.model and not delivery.commit.skipped:
                self.model = self.model.after(delivery.payload)
            self.world.checks.result_handed(self, delivery, included)
        return taken

    def _donate(self):
        self.doing = "taking a snapshot"
        yield self.world.network.delay()
        self.member.state_transfer.donate(self.member.position, self.model, 1, self.model.number)
        self.doing = "aggregating"
        return False

    def _load(self):
        self.doing, model = "loading", self.member.state_transfer.begin_loading()
        yield self.world.network.delay()
        self.model = model
        self.world.checks.state_loaded(self, self.member.loaded())
        return True
