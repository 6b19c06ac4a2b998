"""Gradients of many blocks: how they are cut and when they arrive never changes a bit."""

import random
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gradnet.reducer import pipeline
from gradnet.tensors.framing import framing_of
from gradnet.tensors.layout import BLOCK, Layout, TensorSpec
from tests.tensors.aggregation import RULES, aggregate, in_shards, pipelined
from tests.tensors.strategies import generators, groups, weights_of

# Around the ends of blocks, for each size of element.
lengths = st.sampled_from([1, BLOCK // 8, BLOCK // 4 - 1, BLOCK // 2 + 1]) | st.integers(1, 50_000)
shapes = lengths.map(lambda length: (length,)) | st.just((130, 3, 70))
randoms = st.integers(0, 2**32).map(random.Random)
ordinary_groups = groups(shapes, ["ordinary"])


def bits(result):
    return [tensor.tobytes() for tensor in result.gradients], result.grad_norm, result.digest


@settings(max_examples=50)
@given(groups(shapes), st.sampled_from(RULES), st.sampled_from([None, 1.0]), randoms, st.data())
def test_shards_windows_and_arrival_order_never_change_a_bit(trees, rule, bound, rng, data):
    weights = data.draw(weights_of(trees))

    def through(reducer):
        arrivals = dict(rng.sample(list(trees.items()), len(trees)))
        settings = {"aggregation": rule, "gradient_clipping": bound}
        return bits(aggregate(arrivals, weights, reducer=reducer, **settings))

    whole = through(in_shards([1000]))
    assert through(in_shards([rng.randint(1, 3) for _ in range(3)])) == whole
    with mock.patch.object(pipeline, "WINDOW_BYTES", rng.choice([2, 3, 32]) * BLOCK):
        assert through(pipelined(rng)) == whole


@settings(max_examples=20)
@given(groups(st.integers(1, BLOCK // 8).map(lambda length: (length,))))
def test_a_gradient_gives_the_same_bits_inline_as_streamed(trees):
    assert bits(aggregate(trees)) == bits(aggregate(trees, reducer=in_shards([1])))


@settings(max_examples=30)
@given(ordinary_groups, st.sampled_from(RULES), randoms, st.data())
def test_non_finite_contributions_are_left_out_whole(trees, rule, rng, data):
    weights = data.draw(weights_of(trees))
    spoilt = {}
    for name in ("0", "bb", "z")[: rng.randint(1, 3)]:
        spoilt[name] = [tensor.copy() for tensor in trees["a"]]
        tensor = rng.choice(spoilt[name])
        tensor.flat[rng.randrange(tensor.size)] = rng.choice([np.nan, np.inf, -np.inf])
    all_weights = weights | {name: rng.choice([0.0, 1.0]) for name in spoilt}

    result = aggregate(trees | spoilt, all_weights, aggregation=rule, reducer=pipelined(rng))
    assert result.contributors == list(trees)
    assert bits(result) == bits(aggregate(trees, weights, aggregation=rule, reducer=in_shards([9])))


def test_with_only_non_finite_contributions_the_result_is_zero_and_skipped():
    result = aggregate({"a": np.array([np.inf, 1]), "b": np.array([-np.inf, 1])})
    assert (result.skipped, result.gradients.tolist(), result.contributors) == (True, [0, 0], [])


@settings(max_examples=10)
@given(generators)
def test_the_checksum_notices_a_changed_bit_and_swapped_blocks(rng):
    flat = rng.integers(0, 256, 2 * BLOCK + 4, np.uint8)
    flipped = flat.copy()
    flipped[rng.integers(len(flat))] ^= 1
    swapped = np.concatenate([flat[BLOCK : 2 * BLOCK], flat[:BLOCK], flat[2 * BLOCK :]])
    framing = framing_of(Layout([TensorSpec((), "", "float32", (len(flat) // 4,))]), "none")
    values = {framing.checksum(variant, framing.blocks) for variant in (flat, flipped, swapped)}
    assert len(values) == 3
