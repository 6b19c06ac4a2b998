"""Aggregation rules. Each is Σ factorᵢ·gᵢ / divisor, summed in the order given."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradnet.tensors.layout import Array, product_dtype


class Rule(NamedTuple):
    """One factor for each contribution, none of them above 1, and the divisor."""

    factors: tuple[float, ...]
    divisor: float
    beside: "Rule | None" = None
    """For what travels beside the gradients, if that is another."""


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


def combine(rule: Rule, parts: Sequence[Array], out: Array) -> None:
    """Apply `rule` to equally long vectors, in at least float32. Raises `NonFiniteError`.

    Every element depends on its own column alone, so any split into shards gives the same bits.
    """
    dtype = product_dtype(out.dtype, min(filter(None, rule.factors)))
    total = out if dtype == out.dtype else np.empty(out.shape, dtype)
    with np.errstate(all="ignore"):
        _accumulate(rule, parts, total)
        if total is not out:
            out[:] = total
        if not np.isfinite(out).all():
            _redo_overflows(rule, parts, out)


def _accumulate(rule: Rule, parts: Sequence[Array], total: Array) -> None:
    dtype = total.dtype
    if len(parts) > 1 and rule.factors[0] == rule.factors[1] == 1:
        np.add(parts[0], parts[1], out=total, dtype=dtype)
        done = 2
    else:
        np.multiply(parts[0], rule.factors[0], out=total, dtype=dtype)
        done = 1
    for factor, part in zip(rule.factors[done:], parts[done:], strict=True):
        term = part if factor == 1 else np.multiply(part, factor, dtype=dtype)
        np.add(total, term, out=total, dtype=dtype)
    if rule.divisor != 1:
        np.divide(total, rule.divisor, out=total)


def _redo_overflows(rule: Rule, parts: Sequence[Array], out: Array) -> None:
    """Sum again, with room to spare, the elements whose partial sums may have overflowed."""
    where = np.flatnonzero(~np.isfinite(out))
    columns = [part[where].astype(np.float64) for part in parts]
    if culprits := [i for i, column in enumerate(columns) if not np.isfinite(column).all()]:
        raise NonFiniteError(culprits)
    room = 2.0 ** len(parts).bit_length()
    total = np.empty(len(where), np.float64)
    _accumulate(rule, [column / room for column in columns], total)
    if math.fsum(rule.factors) <= rule.divisor:  # Only rounding takes a mean past its largest term.
        largest = np.abs(columns).max(axis=0) / room
        np.clip(total, -largest, largest, out=total)
    out[where] = total * room
    if not np.isfinite(out[where]).all():
        raise NonFiniteError([])
