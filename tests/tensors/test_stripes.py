"""Striped shares: together they hold each block once, and each has work from the start."""

import itertools

import numpy as np
import pytest

from gradnet.tensors.framing import framing_of
from gradnet.tensors.layout import BLOCK, Layout, TensorSpec
from gradnet.tensors.stripes import ShareFraming


def layout_of(sizes, dtypes=("float32",)):
    pairs = enumerate(zip(sizes, itertools.cycle(dtypes)))
    return Layout(TensorSpec((n,), "l", dtype, (int(size),)) for n, (size, dtype) in pairs)


@pytest.mark.parametrize("seed", range(30))
def test_shares_hold_each_byte_once_whatever_the_order(seed):
    rng = np.random.default_rng(seed)
    sizes = [*rng.integers(0, 10 ** rng.integers(1, 7, 12)), 1]
    framing = framing_of(
        layout_of(sizes, ("float32", "float16")), ("none", "int8", "int4")[seed % 3]
    )
    order = tuple(rng.integers(0, 20, 15).tolist())  # With repeats, gaps and unknown tensors.
    count = len(framing.blocks)
    bounds = sorted({0, count, *rng.integers(0, count, 4).tolist()})
    seen = np.zeros(framing.nbytes, np.uint8)
    for start, stop in itertools.pairwise(bounds):
        share = ShareFraming(framing, range(start, stop), order)
        assert sum(map(len, share.runs)) == stop - start
        cuts = share.cuts(3)
        assert len(cuts) - 1 == -(-(stop - start) // 3)
        assert [share.reducible(cut) for cut in cuts] == cuts
        for lap in itertools.pairwise(cuts):
            for first, last in share.spans(*lap):
                seen[first:last] += 1
    assert (seen == 1).all()


def test_each_share_begins_with_the_first_gradient_and_ends_with_the_last():
    framing = framing_of(layout_of([64 * BLOCK // 4] * 8), "none")
    for start in range(0, 512, 128):
        share = ShareFraming(framing, range(start, start + 128), tuple(range(7, -1, -1)))
        tensors = [block // 64 for run in share.runs for block in run if block != 511]
        assert tensors == sorted(tensors, reverse=True)
        assert all(abs(tensors.count(tensor) - 16) <= 1 for tensor in range(8))
