"""A reducer's sum, norms and checksum, wherever its shards end."""

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from gradnet.protocol.fields import Share
from gradnet.protocol.messages import Assign
from gradnet.reducer.summation import Summation
from gradnet.tensors.layout import BLOCK, largest_value
from gradnet.tensors.norms import layer_norms
from gradnet.tensors.packing import Packed
from gradnet.tensors.rules import NonFiniteError, weighted_mean
from tests.tensors.strategies import DTYPES

LENGTHS = [5, 0, 9 * BLOCK + 1, 1, 700, BLOCK // 4]
each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
each_shard_size = pytest.mark.parametrize("shard", [5000, BLOCK, 100 * BLOCK])


def gradients(dtype):
    rng = np.random.default_rng(0)
    return [[rng.standard_normal(n).astype(dtype) for n in LENGTHS] for _ in range(2)]


def reduced(trees, shard, reducers=1, order=()):
    """The result's tensors, its checksum and each tensor's norm."""
    packed = [Packed.from_tree(tree)[0] for tree in trees]
    layout = packed[0].layout
    flats = [each.read(layout, 0, layout.nbytes) for each in packed]
    blocks, result, reports = -(-layout.nbytes // BLOCK), np.empty(layout.nbytes, np.uint8), []
    for number in range(reducers):
        share = Share(number, blocks * number // reducers, blocks * (number + 1) // reducers)
        assignment = Assign(1, 1, layout, share, (1, 2), weighted_mean([1, 1]), order=order)
        size = assignment.share_framing.nbytes
        spans = list(assignment.share_framing.spans(0, size))
        # Arrays over `bytes` can't be written to.
        copies = [np.frombuffer(b"".join(f[a:b] for a, b in spans), np.uint8) for f in flats]
        summation = Summation(assignment)
        while (done := summation.done) < size:
            summation.add([copy[done:] for copy in copies], min(done + shard, size))
        places = np.concatenate([np.arange(*span) for span in spans])
        result[places] = summation.wire[places] if reducers == 1 else summation.wire
        reports.append(summation.result())
    checksum = sum(report.checksum for report in reports) % 2**64
    return layout.views(result), checksum, layer_norms(layout, [r.norms for r in reports])


@each_dtype
@each_shard_size
@pytest.mark.parametrize(
    ("reducers", "order"), [(1, ()), (1, (5, 4, 3, 2, 1, 0)), (3, ()), (3, (5, 4, 3, 2, 1, 0))]
)
def test_norms_and_checksum_are_those_of_the_result_under_any_plan(dtype, shard, reducers, order):
    trees = gradients(dtype)
    tensors, checksum, norms = reduced(trees, shard, reducers, order)

    assert (checksum, norms) == reduced(trees, 2**30)[1:]
    flat = b"".join(tensor.tobytes() for tensor in tensors)
    hashes = (xxh3_64_intdigest(flat[at : at + BLOCK], at) for at in range(0, len(flat), BLOCK))
    assert checksum == sum(hashes) % 2**64
    expected = [np.linalg.norm(tensor.astype(np.float64)) for tensor in tensors]
    assert [norm.value for norm in norms] == pytest.approx(expected)


@each_dtype
@each_shard_size
@pytest.mark.parametrize("place", [0, 2000, BLOCK - 6, -1])
def test_a_partial_sum_that_overflows_is_mended_and_then_measured(dtype, shard, place):
    trees, largest = gradients(dtype), largest_value(np.dtype(dtype))
    trees[0][2][place] = trees[1][2][place] = largest
    tensors, _, norms = reduced(trees, shard)
    assert tensors[2][place] == largest
    assert norms[2].times(0.5).value == pytest.approx(largest / 2, rel=1e-3)


@each_dtype
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_the_shard_that_holds_a_non_finite_value_raises_though_it_ends_no_block(dtype, value):
    clean, spoilt = np.ones((2, BLOCK), dtype)
    spoilt[20] = value
    layout = Packed.from_tree(clean)[0].layout
    share = Share(0, 0, layout.nbytes // BLOCK)
    summation = Summation(Assign(1, 1, layout, share, (1, 2), weighted_mean([1, 1])))
    with pytest.raises(NonFiniteError) as caught:
        summation.add([clean.view(np.uint8), spoilt.view(np.uint8)], 1000)
    assert caught.value.positions == [1]
