"""Reading a gradient as the flat bytes of a layout, without first building them."""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gradnet.errors import GradientError
from gradnet.tensors.layout import Array, Layout, TensorSpec, overlapping
from gradnet.tensors.tree import Tree, flatten, outline_of

_BYTE = np.dtype(np.uint8)
_KEPT_STRUCTURES = 8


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
            self._bytes = [None if t is None else t.ravel().view(_BYTE) for t in self._tensors]
        except MemoryError:
            reason = "there is no memory to copy the arrays that aren't in C order"
            raise GradientError(reason) from None
        self._tensors, self.scattered = [], False

    @classmethod
    def from_tree(cls, gradients: Tree) -> tuple["Packed", Tree]:
        """Check and pack a caller's gradients. Also returns their skeleton."""
        (layout, order, skeleton), arrays = _take_apart(gradients)
        return cls(layout, [arrays[place] for place in order]), skeleton

    def views(self, layout: Layout, start: int, stop: int) -> list[memoryview]:
        """Bytes `start` to `stop` in `layout`, which may have tensors that count as zeros here."""
        if self.scattered:
            self.gather()
        pieces, sources = [], self._bytes
        for first, last, _, tensor in overlapping(layout.spans, start, stop):
            if (source := sources[tensor]) is None:
                pieces.append(memoryview(bytes(last - first)))
            elif len(source) == last - first:
                pieces.append(source.data)
            else:
                offset = layout.offsets[tensor]
                pieces.append(source.data[first - offset : last - offset])
        return pieces

    def read(self, layout: Layout, start: int, stop: int) -> bytes:
        """A copy of `views`, in one piece."""
        return b"".join(self.views(layout, start, stop))

    def detach(self) -> None:
        """Copy the arrays, so that the caller may change its own."""
        self._bytes = [None if source is None else source.copy() for source in self._bytes]


class _Structure(NamedTuple):
    """All that a gradient has but its values. A training loop hands in the same one each step."""

    layout: Layout
    order: list[int]
    skeleton: Tree


_structures: dict[Hashable, _Structure] = {}
"""By outline. Peers on several threads share it, so each use is a single operation."""


def _take_apart(gradients: Tree) -> tuple[_Structure, list[Array | None]]:
    outline, arrays = outline_of(gradients) or (None, [])
    if structure := _structures.get(outline):
        return structure, arrays
    skeleton, leaves = flatten(gradients)
    structure = _Structure(*_arranged(tuple(leaves)), skeleton)
    if outline is not None:
        if len(_structures) >= _KEPT_STRUCTURES:
            _structures.clear()
        _structures[outline] = structure
    return structure, list(leaves.values())


@lru_cache(maxsize=_KEPT_STRUCTURES)
def _arranged(specs: tuple[TensorSpec, ...]) -> tuple[Layout, list[int]]:
    """The layout of `specs`, and the index in `specs` of each of its tensors."""
    layout, places = Layout(specs), {spec: place for place, spec in enumerate(specs)}
    return layout, [places[spec] for spec in layout.specs]
