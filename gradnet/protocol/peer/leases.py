"""A peer's half of leases: the samples that it holds, and those not yet given to its caller."""

from collections.abc import Callable

from gradnet.errors import ConfigError
from gradnet.protocol import messages as m
from gradnet.protocol.fields import SHARD_PLACES, Data, DataPosition, Stream
from gradnet.protocol.ranges import Range, Ranges, common, merged, without


class PeerLeases:
    def __init__(self, tell: Callable[[m.FromPeer], None]) -> None:
        self.data_set: Data | None = None
        self.size = 0
        """The batch size that the caller asks for."""
        self.held: Ranges = ()
        self._tell = tell
        self._unused: list[Range] = []
        self._asking = False
        self._answer: m.LeaseGrant | None = None

    def begin(self) -> None:
        """The caller starts to ask. An earlier "none left" may no longer be true."""
        self._answer = None

    def take(self, data_set: Data, size: int, may_ask: bool) -> Range | None:
        """Hand out the next lease, which is empty if none is left. `None` means "not yet"."""
        answer, self._answer = self._answer, None
        if answer and answer.refusal:
            self.data_set = None
            raise ConfigError(answer.refusal)
        # A stream's batch may take several leases, and the last asks only for what is missing.
        filling = isinstance(data_set, Stream) and data_set == self.data_set
        batch_size = max(size, self.size) if filling else size
        if self._unused and data_set == self.data_set:
            self.size = batch_size
            start, stop = self._unused.pop(0)
            if stop - start > size:
                self._unused.insert(0, (start + size, stop))
            return start, min(stop, start + size)
        if answer:
            return 0, 0
        if may_ask and not self._asking:
            self.data_set, self.size, self._asking = data_set, batch_size, True
            self._tell(m.LeaseRequest(data_set, size))
        return None

    def receive(self, message: m.LeaseGrant) -> None:
        self._unused += [part for lease in message.leases for part in without([lease], self.held)]
        self.held = merged([*self.held, *message.leases])
        if not message.ahead:
            self._asking, self._answer = False, message

    def release(self, leases: Ranges, failed: bool = False, spent: bool = False) -> None:
        if leases and (ours := common(self.held, leases)):
            self.held = without(self.held, ours)
            self._tell(m.Release(ours, failed, spent))

    def end_shard(self, place: int) -> None:
        """The shard that `place` lies in has no record there, nor beyond."""
        rest = ((place, (place // SHARD_PLACES + 1) * SHARD_PLACES),)
        self.keep(without(self.held, rest))
        self._tell(m.Release(rest, spent=True))

    def committed(self, used: Ranges, position: DataPosition | None) -> None:
        """The leases that were `used` in the step are spent, or back with the coordinator."""
        if self.held and position:
            self.keep(without(position.todo, used))

    def keep(self, leases: Ranges) -> None:
        """Forget all other leases: they are spent, or may go to other peers."""
        self.held = common(self.held, leases)
        self._unused = [part for lease in self._unused for part in common((lease,), self.held)]

    def disconnected(self) -> None:
        self._asking = False
