"""L2 norms that neither overflow nor underflow, of results and of single contributions."""

import itertools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gradnet.tensors.layout import BLOCK, Array, Bytes, Layout, overlapping, product_dtype, wide

_UNIT = 2.0**24
_SAFE_SQUARES = (1e-24, 1e36)  # Within these, a float32 sum of squares lost nothing that counts.

_SHIFT = 1074  # Any float64 times 2**_SHIFT is an integer.
_LARGEST = 2.0**1020  # In a norm's units, more than any finite gradient has.

PackedMeasures = tuple[tuple[bytes, bytes], ...]
"""For each contributor: its squared norm and squared distance within a share."""
PackedNorms = tuple[tuple[int, bytes], ...]
"""For each tensor of a share: its number, and its blocks' norms in units as float64."""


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
    """The norm of each tensor's part of each block of a share."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._blocks: dict[int, list[float]] = {}

    def add(self, shard: Bytes, start: int) -> None:
        """Take in the bytes of the flat form from `start` on."""
        layout = self._layout
        for first, last, dtype, tensor in overlapping(layout.segments, start, start + len(shard)):
            if layout.specs[tensor].non_gradient:
                continue
            cuts, tensors = [], []
            for span in overlapping(layout.spans, first, last):
                for at in (span.start, *range((span.start | (BLOCK - 1)) + 1, span.stop, BLOCK)):
                    cuts.append((at - first) // dtype.itemsize)
                    tensors.append(span.tensor)
            values = shard[first - start : last - start].view(dtype).astype(wide(dtype), copy=False)
            with np.errstate(all="ignore"):
                for tensor, norm in zip(tensors, _norms(values, cuts), strict=True):
                    self._blocks.setdefault(tensor, []).append(norm)

    def result(self) -> PackedNorms:
        return tuple((t, struct.pack(f"<{len(b)}d", *b)) for t, b in self._blocks.items())


def layer_norms(layout: Layout, shares: Iterable[PackedNorms]) -> tuple[Norm, ...]:
    """Each tensor's norm, in the order of the layout's `specs`. Blocks may come in any order."""
    blocks: dict[int, list[float]] = {}
    for tensor, packed in itertools.chain(*shares):
        blocks.setdefault(tensor, []).extend(struct.unpack(f"<{len(packed) // 8}d", packed))
    return tuple(Norm(math.hypot(*sorted(blocks.get(t, ())))) for t in range(len(layout.specs)))


def scale_in_place(values: Array, factor: float) -> None:
    """Multiply by `factor`, which may be far too small for the values' own dtype."""
    if factor != 1:
        dtype = product_dtype(values.dtype, factor)
        with np.errstate(under="ignore"):
            np.multiply(values, factor, out=values, dtype=dtype, casting="unsafe")


def _row_norms(rows: Array) -> list[float]:
    """The norm in units of each row, of float32 or float64. Call it with overflows ignored."""
    return _norms(rows.reshape(-1), range(0, rows.size, rows.shape[1]))


def _norms(values: Array, cuts: Sequence[int]) -> list[float]:
    """The norm in units of `values` from each cut to the next, or to the end."""
    # Not BLAS, whose order of summing depends on the CPU: any machine must get these bits.
    sums = np.add.reduceat(np.square(values), cuts).tolist()
    least, most = _SAFE_SQUARES
    return [
        math.sqrt(squares) / _UNIT if least < squares < most else _careful_norm(values[start:stop])
        for squares, start, stop in zip(sums, cuts, [*cuts[1:], len(values)], strict=True)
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
        dtype = wide(result.dtype)
        with np.errstate(all="ignore"):
            centre = np.divide(result, self._gain, dtype=dtype)
            for squares, part in zip(self._squares, parts, strict=True):
                rows = part.astype(dtype, copy=False)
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
