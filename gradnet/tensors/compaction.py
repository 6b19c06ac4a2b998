"""Keeping the layouts of many steps in little memory.

A layout takes some hundred bytes for each tensor. If different tensors are `None` in each step,
each step has its own layout, and whatever retains results would grow by that much a step.
"""

import zlib
from functools import lru_cache
from typing import Any

import numpy as np

from gradnet.tensors.layout import Layout, TensorSpec

_SPECS_PER_TENSOR = 4  # Beyond that a table is mostly of layouts that are gone.


class LayoutCompactor:
    """Stores layouts as compressed indices into one table of all their tensors."""

    def __init__(self) -> None:
        self._first: Layout | None = None
        self._last: Layout | None = None
        self._indices: dict[TensorSpec, int] = {}
        self._table: list[TensorSpec] = []

    def compact(self, layout: Layout) -> Layout:
        """An equal layout that takes little further memory. Most runs have only one layout."""
        self._first = self._first or layout
        if layout == self._first:
            return self._first
        if isinstance(layout, _CompactLayout):
            return layout
        if self._last is None or layout != self._last:
            self._last = self._compress(layout)
        return self._last

    def _compress(self, layout: Layout) -> Layout:
        if len(self._table) > _SPECS_PER_TENSOR * len(layout.specs):
            self._indices, self._table = {}, []  # Older layouts keep the old table alive.
        indices = list(map(self._indices.get, layout.specs))
        for index, spec in enumerate(layout.specs):
            if indices[index] is None:
                indices[index] = self._indices[spec] = len(self._table)
                self._table.append(spec)
        # Nearly every tensor follows its neighbour in the table, so these are nearly all 1.
        strides = np.diff(np.array(indices, np.int64), prepend=0)
        return _CompactLayout(layout, self._table, zlib.compress(strides.tobytes(), 1))


class _CompactLayout(Layout):
    """Holds only its size and fingerprint. Any other attribute rebuilds the whole layout."""

    def __init__(self, layout: Layout, table: list[TensorSpec], strides: bytes) -> None:
        self.nbytes, self._fingerprint = layout.nbytes, layout._fingerprint
        self._table, self._strides = table, strides

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.expanded(), name)

    @lru_cache(maxsize=2)  # noqa: B019 - It keeps two small objects alive.
    def expanded(self) -> Layout:
        indices = np.frombuffer(zlib.decompress(self._strides), np.int64).cumsum()
        return Layout(map(self._table.__getitem__, indices.tolist()))
