"""One attempt's result, built shard by shard."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradnet.protocol.actions import Reduce
from gradnet.protocol.events import Reduced
from gradnet.tensors.buffers import Buffers
from gradnet.tensors.checksum import Checksum
from gradnet.tensors.layout import Bytes, Layout, overlapping
from gradnet.tensors.norms import LayerNorms
from gradnet.tensors.packing import Packed
from gradnet.tensors.rules import Rule, combine


class Summation:
    def __init__(self, layout: Layout, rule: Rule, buffers: Buffers | None = None) -> None:
        self.flat = (buffers or Buffers()).take(layout.nbytes)
        self.done = 0
        """How many bytes of `flat` are final."""
        self._layout = layout
        self._rule = rule
        self._norms = LayerNorms(layout)
        self._checksum = Checksum()

    def add(self, copies: Sequence[Bytes]) -> None:
        """Reduce the next shard from every contributor's copy of it. Raises `NonFiniteError`."""
        start, stop = self.done, self.done + len(copies[0])
        for first, last, dtype, tensor in overlapping(self._layout.segments, start, stop):
            parts = [copy[first - start : last - start].view(dtype) for copy in copies]
            rule = self._rule.beside if self._layout.specs[tensor].beside else None
            combine(rule or self._rule, parts, self.flat[first:last].view(dtype))
        self._norms.add(self.flat, start, stop)
        self._checksum.add(self.flat, start, stop)
        self.done = stop

    def result(self) -> Reduced:
        return Reduced(self.flat, self._checksum.value, self._norms.result())


def reduce_inline(order: Reduce) -> Reduced:
    """Reduce contributions that came in control messages, as one shard."""
    layout, copies = order.layout, []
    for contribution in order.contributions.values():
        copy = np.frombuffer(contribution.data or b"", np.uint8)
        if contribution.layout != layout:
            packed = Packed(contribution.layout, contribution.layout.views(copy))
            copy = np.frombuffer(packed.read(layout, 0, layout.nbytes), np.uint8)
        copies.append(copy)
    summation = Summation(layout, order.rule)
    summation.add(copies)
    return replace(summation.result(), payload=summation.flat.tobytes())
