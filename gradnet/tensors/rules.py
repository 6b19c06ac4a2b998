"""Aggregation rules. Each is Σ factorᵢ·gᵢ / divisor, summed in the order given.

A rule that trims takes, for each coordinate, the mean of the values that are left instead.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from gradnet.tensors.casts import all_finite, cached_slices, convert, widened
from gradnet.tensors.layout import Array, product_dtype, wide
from gradnet.tensors.norms import scale_in_place

_COLUMNS = 16 * 1024  # This many are sorted at a time, which keeps them in the cache.
_LARGEST_NETWORK = 32  # For more rows NumPy's sort, which makes a call for each column, is faster.
_EXACT_RECIPROCALS = {2.0**exponent: 2.0**-exponent for exponent in range(-1, 64)}
"""Multiplying by one of these gives the same bits as dividing, in half the time."""


class Rule(NamedTuple):
    """One factor for each contribution, none of them above 1, and the divisor."""

    factors: tuple[float, ...]
    divisor: float
    non_gradient: "Rule | None" = None
    """The rule for the tensors that are no gradients, if it differs from this one."""
    trim: int = 0
    """This many of each coordinate's lowest values are dropped, and as many of its highest. Only
    contributions with a factor have a vote."""
    scales: tuple[float, ...] = ()
    """If there are any, each contribution is first multiplied by its own."""
    measured: bool = False
    """Whether the reducer reports each contribution's norm and its distance from the result."""

    @property
    def gain(self) -> float:
        """The result of contributions that are all 1."""
        return math.fsum(self.factors) / self.divisor

    def fits(self, count: int) -> bool:
        """Whether it can be applied to this many contributions."""
        votes = sum(map(bool, self.factors))
        sized = len(self.factors) == count and len(self.scales) in (0, count)
        return sized and 0 <= 2 * self.trim < votes


class NonFiniteError(Exception):
    """The contributions at `positions` hold NaN or infinity. With none, the result overflows."""

    def __init__(self, positions: list[int]) -> None:
        self.positions = positions


def plain_sum(count: int) -> Rule:
    """Σ gᵢ."""
    return Rule((1.0,) * count, 1.0)


def weighted_mean(weights: Sequence[float]) -> Rule:
    """Σ wᵢgᵢ / Σ wᵢ. Some weight must be positive."""
    if min(weights) == max(weights):
        return Rule((1.0,) * len(weights), float(len(weights)))
    # Scaling by a power of two is exact, so round weights give round results.
    exponent = math.frexp(max(weights))[1]
    factors = tuple(math.ldexp(weight, -exponent) for weight in weights)
    return Rule(factors, math.fsum(factors))


def trimmed_mean(votes: Sequence[bool], trim: int) -> Rule:
    """The mean of the votes without the `trim` lowest and highest, as long as one is left.

    So with a `trim` of half the votes or more it is their median.
    """
    count = sum(votes)
    return Rule(tuple(map(float, votes)), float(count), trim=min(trim, (count - 1) // 2))


def combine(rule: Rule, parts: Sequence[Array], out: Array) -> None:
    """Apply `rule` to equally long vectors, in at least float32. Raises `NonFiniteError`.

    Every element depends on its own column alone, so any split into shards gives the same bits.
    """
    combine_unchecked(rule, parts, out)
    with np.errstate(all="ignore"):
        if not all_finite(out):
            _redo_overflows(rule, _scaled(rule, parts), out)


@np.errstate(all="ignore")
def combine_unchecked(rule: Rule, parts: Sequence[Array], out: Array) -> None:
    """The same as `combine`, provided that `out` turns out finite. If not, call `combine`."""
    parts = _scaled(rule, parts)
    if rule.trim:
        for start in range(0, len(out), _COLUMNS):
            columns = slice(start, start + _COLUMNS)
            _trim(rule, [part[columns] for part in parts], out[columns])
        return
    dtype = product_dtype(out.dtype, min(filter(None, rule.factors)))
    if dtype == out.dtype:
        _accumulate(rule, parts, out)
        return
    for columns in cached_slices(out):
        total = np.empty_like(out[columns], dtype)
        _accumulate(rule, (widened(part[columns]) for part in parts), total)
        convert(total, out[columns])


def _scaled(rule: Rule, parts: Sequence[Array]) -> Sequence[Array]:
    if not rule.scales:
        return parts
    scaled = list(parts)
    for index, scale in enumerate(rule.scales):
        if scale != 1:
            scaled[index] = np.empty_like(parts[index], wide(parts[index].dtype))
            convert(parts[index], scaled[index])
            scale_in_place(scaled[index], scale)
    return scaled


def _trim(rule: Rule, parts: Sequence[Array], out: Array) -> None:
    table = np.empty((len(parts), len(out)), wide(out.dtype))
    for row, part in zip(table, parts, strict=True):
        convert(part, row)
    # Trimming would hide them, and their sender would never learn that it has diverged.
    if not (finite := np.isfinite(table).all(axis=1)).all():
        raise NonFiniteError(np.flatnonzero(~finite).tolist())
    votes = table if all(rule.factors) else table[np.flatnonzero(rule.factors)]
    kept = _sort_columns(votes)[rule.trim : -rule.trim]
    kept[0] += 0.0  # Machines differ in how they sort -0 and 0. Now neither sums to -0.
    combine(weighted_mean([1.0] * len(kept)), kept, out)


def _accumulate(rule: Rule, parts: Iterable[Array], total: Array) -> None:
    """Each of `parts` is asked for only when it is needed, so it may be made on demand."""
    dtype, factors, parts = total.dtype, rule.factors, iter(parts)
    if factors[:2] == (1, 1):
        np.add(next(parts), next(parts), out=total, dtype=dtype)
        done = 2
    else:
        np.multiply(next(parts), factors[0], out=total, dtype=dtype)
        done = 1
    product = None  # Reused, as memory that is freed in between is faulted in anew.
    for factor, part in zip(factors[done:], parts, strict=True):
        if factor != 1:
            part = product = np.multiply(part, factor, out=product, dtype=dtype)
        np.add(total, part, out=total, dtype=dtype)
    if rule.divisor not in _EXACT_RECIPROCALS:
        np.divide(total, rule.divisor, out=total)
    elif rule.divisor != 1:
        np.multiply(total, _EXACT_RECIPROCALS[rule.divisor], out=total)


def _redo_overflows(rule: Rule, parts: Sequence[Array], out: Array) -> None:
    """Sum again, scaled down, the elements whose partial sums may have overflowed."""
    where = np.flatnonzero(~np.isfinite(out))
    columns = [part[where].astype(np.float64) for part in parts]
    if culprits := [i for i, column in enumerate(columns) if not np.isfinite(column).all()]:
        raise NonFiniteError(culprits)
    headroom = 2.0 ** len(parts).bit_length()
    total = np.empty(len(where), np.float64)
    _accumulate(rule, [column / headroom for column in columns], total)
    if math.fsum(rule.factors) <= rule.divisor:  # Only rounding takes a mean past its largest term.
        largest = np.abs(columns).max(axis=0) / headroom
        np.clip(total, -largest, largest, out=total)
    out[where] = total * headroom
    if not np.isfinite(out[where]).all():
        raise NonFiniteError([])


def _sort_columns(table: Array) -> list[Array]:
    """The rows of a finite `table` once each of its columns is sorted. It is overwritten."""
    if len(table) > _LARGEST_NETWORK:
        table.sort(axis=0)
        return list(table)
    rows, scratch = list(table), np.empty_like(table[0])
    for low, high in _sorting_network(len(rows)):
        np.minimum(rows[low], rows[high], out=scratch)
        np.maximum(rows[low], rows[high], out=rows[high])
        rows[low], scratch = scratch, rows[low]
    return rows


@cache
def _sorting_network(count: int) -> list[tuple[int, int]]:
    """The pairs that Batcher's odd-even merge sort puts in order, one after another."""
    powers = [2**exponent for exponent in range((count - 1).bit_length())]
    return [
        (low, low + gap)
        for run in powers
        for gap in reversed(powers[: run.bit_length()])
        for first in range(gap % run, count - gap, 2 * gap)
        for low in range(first, min(first + gap, count - gap))
        if low // (2 * run) == (low + gap) // (2 * run)
    ]
