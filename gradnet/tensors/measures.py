"""How large each contribution is, and how far from the result.

The squares of the blocks' norms are added as integers, without rounding. So shares can be added up
in any grouping, and what is decided from them doesn't depend on who reduced which.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gradnet.tensors.layout import Array, wide
from gradnet.tensors.norms import Norm, row_norms

_SHIFT = 1074  # Any float64 times 2**_SHIFT is an integer.
_LARGEST = 2.0**1020  # In a norm's units, more than any finite gradient has.

PackedMeasures = tuple[tuple[bytes, bytes], ...]
"""For each contributor: its squared norm and squared distance within a share."""


class Measure(NamedTuple):
    """Of a contribution as it was sent, without what travels beside it."""

    norm: Norm
    distance: Norm


class Gauge:
    """Measures the contributions to one share."""

    def __init__(self, count: int, gain: float) -> None:
        """`gain` is how many times a contribution the result would be, if all were the same."""
        self._squares = [[0, 0] for _ in range(count)]
        self._gain = gain

    def add(self, parts: Sequence[Array], result: Array) -> None:
        """Take in rows of every contribution and of the result, each row from its own block."""
        dtype = wide(result.dtype)
        with np.errstate(all="ignore"):
            centre = np.divide(result, self._gain, dtype=dtype)
            for squares, part in zip(self._squares, parts, strict=True):
                rows = part.astype(dtype, copy=False)
                squares[0] += sum(map(_square, row_norms(rows)))
                squares[1] += sum(map(_square, row_norms(rows - centre)))

    def result(self) -> PackedMeasures:
        return tuple((_packed(norm), _packed(distance)) for norm, distance in self._squares)


def measures_of(shares: Iterable[PackedMeasures]) -> tuple[Measure, ...]:
    """Each contributor's, over all shares."""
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
