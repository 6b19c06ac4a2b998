"""Copies of recent results, which a peer keeps in the coordinator's stead.

Where peers sum among themselves, the coordinator never sees a whole result. It recalls one from
here when a late joiner has to be replayed, so that its link carries no result that nobody needs.
"""

from gradnet.tensors.buffers import BufferPool
from gradnet.tensors.layout import Bytes

_REPLAYED_BYTES = 64 * 2**20


class KeptResults:
    def __init__(self) -> None:
        self.buffers = BufferPool()
        self._by_step: dict[int, tuple[int, Bytes]] = {}
        self._replayed_bytes = 0  # Since the last plan.

    def add(self, step: int, checksum: int, wire: Bytes) -> None:
        """The result may be provisional: a recall names the checksum that was committed."""
        self._by_step[step] = checksum, wire

    def add_replayed(self, step: int, checksum: int, wire: Bytes) -> None:
        """Keep a copy too, so that peers can be restarted in turn. No plan bounds these."""
        if self._replayed_bytes + len(wire) <= _REPLAYED_BYTES:
            self._replayed_bytes += len(wire)
            self.add(step, checksum, wire.copy())

    def get(self, step: int, checksum: int) -> Bytes | None:
        kept = self._by_step.get(step)
        return kept[1] if kept and kept[0] == checksum else None

    def keep_only(self, steps: range) -> None:
        self._replayed_bytes = 0
        self._by_step = {step: kept for step, kept in self._by_step.items() if step in steps}
