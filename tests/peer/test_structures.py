"""What `aggregate` takes, and the form in which it comes back."""

from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest

import gradnet
from tests.support.group import INLINE, STREAMED, begin, full, handed_in, noise, step

Pair = namedtuple("Pair", "weight bias")


async def test_nested_containers_come_back_as_they_went_in(group, size):
    def tree(value):
        pair = Pair(full((2, 3), value + 1), full((), value + 2))
        return {"z": [full(size, value), (full((0, 4), 0),)], "a": {3: pair}, "empty": []}

    _, *peers = await group("ab")
    gradients = (await step(peers, [tree(1), tree(3)]))[0].gradients
    np.testing.assert_equal(gradients, tree(2))
    assert list(gradients) == ["z", "a", "empty"]
    kinds = [type(node) for node in (gradients["z"], gradients["z"][1], gradients["a"][3])]
    assert kinds == [list, tuple, Pair]
    assert (gradients["z"][1][0].shape, gradients["a"][3].bias.shape) == ((0, 4), ())


async def test_tensors_are_matched_by_name_not_by_position(group, size):
    _, *peers = await group("ab")
    ours, theirs = (
        {"x": full(size, 1), "y": full(size, 10)},
        {"y": full(size, 20), "x": full(size, 3)},
    )
    for result in await step(peers, [ours, theirs]):
        np.testing.assert_equal(result.gradients, {"x": full(size, 2), "y": full(size, 15)})


async def test_each_tensor_keeps_its_dtype_and_precision(group, size):
    dtypes = [np.float16, np.float64, ml_dtypes.bfloat16, np.float32]
    rng = np.random.default_rng(0)
    given = [[rng.uniform(1, 2, size).astype(dtype) for dtype in dtypes] for _ in "ab"]
    _, *peers = await group("ab")
    result, _ = await step(peers, given, [1, 2])
    for dtype, tensor, *parts in zip(dtypes, result.gradients, *given, strict=True):
        assert tensor.dtype == dtype
        expected = np.average(np.array(parts, np.float64), axis=0, weights=[1, 2])
        tolerance = 2 * float(ml_dtypes.finfo(dtype).eps)
        np.testing.assert_allclose(tensor.astype(np.float64), expected, rtol=tolerance)


@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x.astype(">f4"),
    ],
    ids=["fortran", "reversed", "strided", "big-endian"],
)
async def test_memory_order_does_not_matter(group, size, arrange):
    _, *peers = await group("ab")
    matrix = noise((size // 7, 7))
    for result in await step(peers, [matrix, arrange(matrix)]):
        np.testing.assert_array_equal(result.gradients, matrix, strict=True)


async def test_a_lacking_gradient_counts_as_zero_unless_all_lack_it(group, size):
    _, *peers = await group("ab")
    ours = {"shared": full(2, 1), "own": full(size, 8), "unused": None}
    theirs = {"shared": full(2, 5), "own": None, "unused": None}
    for result in await step(peers, [ours, theirs], [1, 3]):
        expected = {"shared": full(2, 4), "own": full(size, 2), "unused": None}
        np.testing.assert_equal(result.gradients, expected)
    assert (await step(peers, [dict.fromkeys(ours)] * 2))[0].gradients == dict.fromkeys(ours)


async def test_steps_may_switch_between_the_data_paths(group):
    _, *peers = await group("ab")
    for large in (None, full(STREAMED, 2), None, full(STREAMED, 3)):
        gradients = [full(INLINE, 1), large]
        np.testing.assert_equal((await step(peers, [gradients] * 2))[1].gradients, gradients)


@pytest.mark.parametrize("values", [32 * 1024, 32 * 1024 + 1, 256 * 1024, 5_000_000])
async def test_sizes_at_the_edges_of_a_message_and_a_window_come_back_whole(group, values):
    _, *peers = await group("ab", aggregation="sum")
    gradients = [noise(values, seed) for seed in range(2)]
    np.testing.assert_array_equal((await step(peers, gradients))[0].gradients, sum(gradients))


async def test_the_input_is_unchanged_and_the_result_is_the_callers_to_keep(group, join, size):
    hub, a = await group("a", gradient_clipping=1)
    given = noise(size)
    first = await a.aggregate(given)
    np.testing.assert_array_equal(given, noise(size))
    assert not np.shares_memory(given, first.gradients)
    original = first.gradients.copy()
    first.gradients[:] = 7
    given.flags.writeable = False
    await a.aggregate(given)
    assert (first.gradients == 7).all()
    replayed = await (await join(hub.url, "b")).missed()
    np.testing.assert_array_equal(replayed[0].gradients, original)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"weight": -1}, "weight"),
        ({"weight": np.nan}, "weight"),
        ({"weight": np.inf}, "weight"),
        ({"weight": "3"}, "weight"),
        ({"weight": None}, "weight"),
        ({"gradients": {"w": np.arange(3)}}, "'w' has dtype int"),
        ({"gradients": {"w": np.array([None])}}, "'w' has dtype object"),
        ({"gradients": {"w": np.ones(3, complex)}}, "'w' has dtype complex"),
        ({"gradients": {"w": "text"}}, "'w' is a str"),
        ({"gradients": {}}, "no tensor"),
        ({"scalars": {"loss": "low"}}, "'loss' must be a number"),
        ({"scalars": np.ones(2)}, "scalars must be a dict"),
        ({"timeout": -1}, "timeout"),
    ],
)
async def test_a_bad_argument_is_named_and_costs_nothing(group, arguments, complaint):
    hub, a = await group("a")
    with pytest.raises(gradnet.GradnetError, match=complaint):
        await a.aggregate(**{"gradients": full(3, 1)} | arguments)
    assert hub.stats()["total_steps"] == 0
    assert (await a.aggregate(full(3, 1))).step == 1


async def test_only_the_peer_with_another_shape_is_refused_even_if_it_came_first(group, size):
    hub, odd, *others = await group("xab")
    refused = begin(odd, {"w": full(size, 9), "bias": full(4, 9)})
    await handed_in(hub, "x")
    results = await step(others, [{"w": full(size, 1), "bias": full(3, 1)}] * 2)
    with pytest.raises(gradnet.LayoutError, match=r"'bias' has shape \(4,\).* \(3,\)"):
        await refused
    assert results[0].contributors == ["a", "b"]
    assert (results[0].gradients["w"] == 1).all()


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        ({"bias": full(4, 1)}, r"'bias' has shape \(4,\).* \(3,\)"),
        ({"bias": np.ones(3)}, "'bias' has dtype float64.* float32"),
        ({"extra": full(3, 1)}, "adds 'extra'"),
    ],
)
async def test_a_joiner_with_a_wrong_layout_may_mend_it(group, join, size, wrong, complaint):
    hub, a = await group("a")
    right = {"w": full(size, 1), "bias": full(3, 1)}
    await a.aggregate(right)
    b = await join(hub.url, "b", from_step="latest")
    with pytest.raises(gradnet.LayoutError, match=complaint):
        await b.aggregate(right | wrong)
    mended = begin(b, right)
    await handed_in(hub, "b", 2)
    assert (await a.aggregate(right)).contributors == (await mended).contributors == ["a", "b"]
