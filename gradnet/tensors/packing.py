"""Reading a gradient as the flat bytes of a layout, without first building them."""

from functools import cached_property, lru_cache

import numpy as np

from gradnet.errors import GradientError
from gradnet.tensors.layout import Array, Bytes, Layout, TensorSpec, overlapping
from gradnet.tensors.tree import Tree, flatten


class Packed:
    """One peer's gradient. It borrows the caller's arrays until `detach`."""

    def __init__(self, layout: Layout, tensors: list[Array | None]) -> None:
        self.layout = layout
        self._tensors = tensors

    @property
    def scattered(self) -> bool:
        """Whether `gather` has to copy some array, such as a transposed one."""
        return not all(tensor is None or tensor.flags.c_contiguous for tensor in self._tensors)

    def gather(self) -> None:
        """Copy the arrays that aren't in C order. Call it once the layout has passed the limits."""
        try:
            self._tensors = [None if t is None else t.ravel() for t in self._tensors]
        except MemoryError:
            raise GradientError(
                "there is no memory to copy the arrays that aren't in C order"
            ) from None

    @cached_property
    def _bytes(self) -> list[Bytes | None]:
        tensors, self._tensors = self._tensors, []
        return [None if tensor is None else tensor.ravel().view(np.uint8) for tensor in tensors]

    @classmethod
    def from_tree(cls, gradients: Tree) -> tuple["Packed", Tree]:
        """Check and pack a caller's gradients. Also returns their skeleton."""
        skeleton, leaves = flatten(gradients)
        layout, order = _arranged(tuple(leaves))
        arrays = list(leaves.values())
        return cls(layout, [arrays[place] for place in order]), skeleton

    def views(self, layout: Layout, start: int, stop: int) -> list[memoryview]:
        """Bytes `start` to `stop` in `layout`, which may have tensors that count as zeros here."""
        pieces = []
        for span in overlapping(layout.spans, start, stop):
            source = self._bytes[span.tensor]
            if source is None:
                pieces.append(memoryview(bytes(span.stop - span.start)))
            else:
                offset = layout.offsets[span.tensor]
                pieces.append(source.data[span.start - offset : span.stop - offset])
        return pieces

    def read(self, layout: Layout, start: int, stop: int) -> bytes:
        """A copy of `views`, in one piece."""
        return b"".join(self.views(layout, start, stop))

    def detach(self) -> None:
        """Copy the arrays, so that the caller may change its own."""
        self._bytes = [None if source is None else source.copy() for source in self._bytes]


@lru_cache(maxsize=16)
def _arranged(specs: tuple[TensorSpec, ...]) -> tuple[Layout, list[int]]:
    """Their layout, and where each of its tensors is among them."""
    layout, places = Layout(specs), {spec: place for place, spec in enumerate(specs)}
    return layout, [places[spec] for spec in layout.specs]
