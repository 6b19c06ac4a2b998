"""L2 norms that neither overflow nor underflow, and clipping by them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gradnet.tensors.layout import BLOCK, Array, Bytes, Layout, overlapping, product_dtype, wide

_UNIT = 2.0**24
_SAFE_SQUARES = (1e-24, 1e36)  # Within these, a float32 sum of squares lost nothing that counts.


class Norm(NamedTuple):
    """An L2 norm, held in large units: that of finite values may exceed the largest float."""

    units: float

    @classmethod
    def joint(cls, norms: Iterable["Norm"]) -> "Norm":
        """The norm of several vectors together."""
        return cls(math.hypot(*(norm.units for norm in norms)))

    @property
    def value(self) -> float:
        return self.units * _UNIT

    def times(self, factor: float) -> "Norm":
        return Norm(self.units * factor)

    def clip_factor(self, bound: float | None) -> float:
        """min(1, bound / norm)."""
        return 1.0 if bound is None or self.value <= bound else bound / _UNIT / self.units


class LayerNorms:
    """Each tensor's norm, gathered shard by shard. Give it the shards in order."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._blocks: list[list[float]] = [[] for _ in layout.specs]

    def add(self, flat: Bytes, start: int, stop: int) -> None:
        """Take in the shard `flat[start:stop]`."""
        with np.errstate(all="ignore"):
            for first, last, dtype, tensor in overlapping(self._layout.spans, start, stop):
                if self._layout.specs[tensor].beside:
                    continue
                lead = -first % BLOCK // dtype.itemsize
                self._blocks[tensor] += _block_norms(flat[first:last].view(dtype), lead)

    def result(self) -> tuple[Norm, ...]:
        """In the order of the layout's `specs`."""
        return tuple(Norm(math.hypot(*blocks)) for blocks in self._blocks)


def scale_in_place(values: Array, factor: float) -> None:
    """Multiply by `factor`, which may be far too small for the values' own dtype."""
    if factor != 1:
        dtype = product_dtype(values.dtype, factor)
        with np.errstate(under="ignore"):
            np.multiply(values, factor, out=values, dtype=dtype, casting="unsafe")


def _block_norms(values: Array, lead: int) -> list[float]:
    """The norm in units of each block of `values`, where the first boundary is at `lead`."""
    size = BLOCK // values.itemsize
    values = values.astype(wide(values.dtype), copy=False)
    lead = min(lead, len(values))
    tail = len(values) - (len(values) - lead) % size
    norms = []
    for rows in (values[None, :lead], values[lead:tail].reshape(-1, size), values[None, tail:]):
        if rows.size:
            for row, squares in enumerate(np.vecdot(rows, rows).tolist()):
                safe = _SAFE_SQUARES[0] < squares < _SAFE_SQUARES[1]
                norms.append(math.sqrt(squares) / _UNIT if safe else _careful_norm(rows[row]))
    return norms


def _careful_norm(values: Array) -> float:
    largest = float(np.abs(values).max())
    if largest == 0 or not math.isfinite(largest):
        return largest
    shrunk = values.astype(np.float64) / largest
    return largest / _UNIT * math.sqrt(shrunk @ shrunk)
