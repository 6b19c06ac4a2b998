"""Reading a gradient as the flat bytes of a layout, without first building them."""

from functools import lru_cache

import numpy as np

from gradnet.errors import GradientError
from gradnet.tensors.layout import Array, Layout, TensorSpec, overlapping
from gradnet.tensors.tree import Tree, flatten


class Packed:
    """One peer's gradient. It borrows the caller's arrays until `detach`."""

    def __init__(self, layout: Layout, tensors: list[Array | None]) -> None:
        self.layout = layout
        self._tensors = tensors
        self.scattered = not all(t is None or t.flags.c_contiguous for t in tensors)
        """Whether some array, such as a transposed one, must be copied before it can be read."""
        if not self.scattered:
            self.gather()

    def gather(self) -> None:
        """Copy any `scattered` arrays. Check the layout against the limits before calling this."""
        try:
            self._bytes = [None if t is None else t.ravel().view(np.uint8) for t in self._tensors]
        except MemoryError:
            reason = "there is no memory to copy the arrays that aren't in C order"
            raise GradientError(reason) from None
        self._tensors, self.scattered = [], False

    @classmethod
    def from_tree(cls, gradients: Tree) -> tuple["Packed", Tree]:
        """Check and pack a caller's gradients. Also returns their skeleton."""
        skeleton, leaves = flatten(gradients)
        layout, order = _arranged(tuple(leaves))
        arrays = list(leaves.values())
        return cls(layout, [arrays[place] for place in order]), skeleton

    def views(self, layout: Layout, start: int, stop: int) -> list[memoryview]:
        """Bytes `start` to `stop` in `layout`, which may have tensors that count as zeros here."""
        if self.scattered:
            self.gather()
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
    """The layout of `specs`, and the index in `specs` of each of its tensors."""
    layout, places = Layout(specs), {spec: place for place, spec in enumerate(specs)}
    return layout, [places[spec] for spec in layout.specs]
