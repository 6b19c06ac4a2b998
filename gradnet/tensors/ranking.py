"""Sorting each coordinate across a few vectors."""

from functools import cache

import numpy as np

from gradnet.tensors.layout import Array

_LARGEST_NETWORK = 32  # For more rows NumPy's sort, which makes a call for each column, is faster.


def sort_columns(table: Array) -> list[Array]:
    """The rows of a finite `table` once each of its columns is sorted. It is overwritten."""
    if len(table) > _LARGEST_NETWORK:
        table.sort(axis=0)
        return list(table)
    rows, spare = list(table), np.empty_like(table[0])
    for low, high in _network(len(rows)):
        np.minimum(rows[low], rows[high], out=spare)
        np.maximum(rows[low], rows[high], out=rows[high])
        rows[low], spare = spare, rows[low]
    return rows


@cache
def _network(count: int) -> list[tuple[int, int]]:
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
