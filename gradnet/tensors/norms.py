"""L2 norms that neither overflow nor underflow, of results and of single contributions."""

import itertools
import math
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gradnet.tensors.casts import all_finite, cached_slices, convert, widened
from gradnet.tensors.layout import BLOCK, Array, Bytes, Layout, product_dtype

_UNIT = 2.0**24
_SAFE_SQUARES = (1e-24, 1e36)  # Within these, a float32 sum of squares lost nothing that counts.

_SHIFT = 1074  # Any float64 times 2**_SHIFT is an integer.
_LARGEST = 2.0**1020  # In a norm's units, more than any finite gradient has.

PackedMeasures = tuple[tuple[bytes, bytes], ...]
"""For each contributor: its squared norm and squared distance within a share."""
PackedNorms = tuple[tuple[int, bytes], ...]
"""For each run of cells in a share: the first one's number, and their norms in units as float64.

A *cell* is one tensor's part of one block. Cells are numbered in the order of the flat form.
"""


class Norm(NamedTuple):
    """An L2 norm, in units of 2**24, as the norm of finite values may exceed the largest float."""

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


class BlockNorms:
    """The norm of each cell of a share: see `PackedNorms`."""

    def __init__(self, layout: Layout) -> None:
        self._starts = _cells(layout).starts
        self._runs: list[tuple[int, list[float]]] = []

    def add(self, flat: Bytes, origin: int, start: int, stop: int, dtype: np.dtype[Any]) -> bool:
        """Measure the gradients from byte `start` to `stop`. Returns whether all are finite.

        The first byte of `flat` is byte `origin` of the flat form. A cell that began before `start`
        is measured from its beginning, so it makes no difference where shards end.
        """
        starts = self._starts
        first, last = bisect_right(starts.data, start) - 1, bisect_left(starts.data, stop)
        if stop < starts.item(first + 1):  # No cell ends here.
            return all_finite(flat[start - origin : stop - origin].view(dtype))
        begin = starts.item(first)
        values = flat[begin - origin : stop - origin].view(dtype)
        norms = _norms(values, (starts[first:last] - begin) // dtype.itemsize)
        if not self._runs or not 0 <= first - self._runs[-1][0] <= len(self._runs[-1][1]):
            self._runs.append((first, []))
        number, run = self._runs[-1]
        run[first - number :] = norms  # A later call replaces the norm of an unfinished cell.
        return math.isfinite(sum(norms))

    def result(self) -> PackedNorms:
        return tuple((first, struct.pack(f"<{len(run)}d", *run)) for first, run in self._runs)


class _Cells(NamedTuple):
    starts: Array
    """Each cell's offset in the flat form, and the end of the last cell."""
    tensors: Array
    """Each cell's index in the layout's `specs`."""


@lru_cache(maxsize=2)
def _cells(layout: Layout) -> _Cells:
    spans = [span for span in layout.spans if span.start < span.stop]
    firsts = np.array([span.start for span in spans], np.int64)
    tensors = np.array([span.tensor for span in spans], np.int32)
    blocks = np.arange(0, layout.nbytes, BLOCK, dtype=np.int64)
    starts = np.sort(np.concatenate([blocks, firsts[firsts % BLOCK != 0]]))
    return _Cells(
        np.append(starts, layout.nbytes), tensors[firsts.searchsorted(starts, "right") - 1]
    )


def layer_norms(layout: Layout, shares: Iterable[PackedNorms]) -> tuple[Norm, ...]:
    """Each tensor's norm, in the order of the layout's `specs`. Cells may come in any order."""
    tensors = _cells(layout).tensors.data
    cells: list[list[float]] = [[] for _ in layout.specs]
    for first, packed in itertools.chain(*shares):
        norms = struct.unpack(f"<{len(packed) // 8}d", packed)
        for tensor, norm in zip(tensors[first:], norms, strict=False):
            cells[tensor].append(norm)
    return tuple([Norm(math.hypot(*sorted(norms))) for norms in cells])


def scale_in_place(values: Array, factor: float) -> None:
    """Multiply by `factor`, which may be far too small for the values' own dtype."""
    if factor == 1:
        return
    dtype = product_dtype(values.dtype, factor)
    with np.errstate(under="ignore"):
        if dtype == values.dtype or not values.ndim:
            np.multiply(values, factor, out=values, dtype=dtype, casting="unsafe")
            return
        for rows in cached_slices(values):
            convert(np.multiply(widened(values[rows]), factor, dtype=dtype), values[rows])


def _row_norms(rows: Array) -> list[float]:
    """The norm in units of each row, of float32 or float64."""
    return _norms(rows.reshape(-1), np.arange(0, rows.size, rows.shape[1]))


@np.errstate(all="ignore")
def _norms(values: Array, cuts: Array) -> list[float]:
    """The norm in units of `values` from each cut to the next, or to the end."""
    wide = widened(values)
    squared = np.square(wide, out=None if wide is values else wide)
    # Not BLAS, whose order of summing depends on the CPU: any machine must get these bits.
    sums = np.add.reduceat(squared, cuts).tolist()
    least, most = _SAFE_SQUARES
    bounds = [*cuts.tolist(), len(values)]
    return [
        math.sqrt(squares) / _UNIT
        if least < squares < most
        else _careful_norm(widened(values[bounds[index] : bounds[index + 1]]))
        for index, squares in enumerate(sums)
    ]


def _careful_norm(values: Array) -> float:
    largest = float(np.abs(values).max())
    if largest == 0 or not math.isfinite(largest):
        return largest
    shrunk = values.astype(np.float64) / largest
    return largest / _UNIT * math.sqrt(np.square(shrunk).sum())


class Measure(NamedTuple):
    """A contribution's norm as it was sent, and its distance from the result. Gradients only."""

    norm: Norm
    distance: Norm


class ContributionMeter:
    """Measures the contributions to one share.

    The blocks' squared norms are added as integers, without rounding. So shares can be added up in
    any grouping, and no decision depends on who reduced which share.
    """

    def __init__(self, count: int, gain: float) -> None:
        """If all contributions were equal, the result would be `gain` times one of them."""
        self._squares = [[0, 0] for _ in range(count)]
        self._gain = gain

    def add(self, parts: Sequence[Array], result: Array) -> None:
        """Take in rows of every contribution and of the result, each row from its own block."""
        with np.errstate(all="ignore"):
            centre = widened(result) / self._gain
            for squares, part in zip(self._squares, parts, strict=True):
                rows = widened(part)
                squares[0] += sum(map(_square, _row_norms(rows)))
                squares[1] += sum(map(_square, _row_norms(rows - centre)))

    def result(self) -> PackedMeasures:
        return tuple((_packed(norm), _packed(distance)) for norm, distance in self._squares)


def measures_of(shares: Iterable[PackedMeasures]) -> tuple[Measure, ...]:
    """Each contributor's measure, over all shares."""
    return tuple(
        Measure(*map(_root, zip(*pairs, strict=True))) for pairs in zip(*shares, strict=True)
    )


def _square(units: float) -> int:
    numerator, denominator = min(units, _LARGEST).as_integer_ratio()  # A distance may overflow.
    return numerator**2 << 2 * (_SHIFT + 1 - denominator.bit_length())


def _packed(square: int) -> bytes:
    return square.to_bytes(-(-square.bit_length() // 8))


def _root(squares: Iterable[bytes]) -> Norm:
    total = min(sum(map(int.from_bytes, squares)), _square(_LARGEST))
    return Norm(math.isqrt(total) / (1 << _SHIFT))
