"""What a compressed run delivers, and what it costs."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

import gradnet
from gradnet.tensors.tree import NonGradient
from tests.compression.support import CODECS, ERROR, RAGGED
from tests.support.group import STREAMED, assert_one_answer, full, noise, step
from tests.tensors.strategies import DTYPES


@pytest.mark.parametrize("name", ["bf16", "fp16", "int8", "int4", "topk:1"])
async def test_every_dtype_and_shape_comes_back_within_the_codecs_error(group, name):
    _, *peers = await group("ab", compression=name)
    shapes = [(), (0, 3), (1,), (3, 257), (RAGGED,)]
    trees = [
        {
            key: [np.random.default_rng(seed).uniform(-1, 1, s).astype(dtype) for s in shapes]
            for key, dtype in DTYPES.items()
        }
        for seed in range(2)
    ]
    result, _ = await step(peers, trees, [1, 3])
    for key, dtype in DTYPES.items():
        bound = 1.5 * ERROR.get(name, 0) + 2 * float(ml_dtypes.finfo(dtype).eps)
        for found, a, b in zip(result.gradients[key], trees[0][key], trees[1][key], strict=True):
            assert (found.dtype, found.shape) == (dtype, a.shape)
            expected = (a.astype(np.float64) + 3 * b.astype(np.float64)) / 4
            np.testing.assert_allclose(found.astype(np.float64), expected, rtol=0, atol=bound)


async def test_under_int4_a_small_tensor_keeps_its_precision_between_large_ones(group):
    _, *peers = await group("ab", compression="int4")
    tree = [1e6 * noise(RAGGED), 1e-6 * noise(5, 1), 1e6 * noise(300, 2)]
    result, _ = await step(peers, [tree] * 2)
    for found, sent in zip(result.gradients, tree, strict=True):
        assert np.abs(found - sent).max() <= np.abs(sent).max() / 13.9


async def test_under_topk_a_small_tensor_is_not_starved_by_large_neighbours(group):
    _, *peers = await group("ab", compression="topk:0.01")
    tree, total = [1e6 * noise(RAGGED), np.full(5, 1e-6, np.float32), 1e6 * noise(300, 2)], 0
    for _ in range(20):
        result, _ = await step(peers, [tree] * 2)
        total += result.gradients[1]
    assert (total >= 15.9e-6).all()  # Each of the five has its turn in every five steps.


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CODECS)
async def test_the_largest_finite_gradients_give_finite_results_step_after_step(group, name, dtype):
    _, *peers = await group("ab", compression=name)
    largest = float(ml_dtypes.finfo(DTYPES[dtype]).max)
    gradient = (np.linspace(-1, 1, 1001) * largest).astype(DTYPES[dtype])
    for _ in range(4):
        result, _ = await step(peers, [gradient] * 2)
        assert result.contributors == ["a", "b"]
        assert 0.7 * largest < np.abs(result.gradients.astype(np.float64)).max() <= largest


@pytest.mark.parametrize("name", CODECS)
async def test_the_clip_bound_holds_on_what_is_delivered(group, name):
    _, *peers = await group("ab", compression=name, gradient_clipping=1.5)
    for number in range(6):
        results = await step(peers, [noise(RAGGED, [number, seed]) for seed in range(2)])
        assert_one_answer(results)
        assert np.linalg.norm(results[0].gradients.astype(np.float64)) == pytest.approx(1.5, 1e-6)


@pytest.mark.parametrize("name", CODECS)
async def test_buffers_and_scalars_bypass_the_codec(group, name):
    _, a, b = await group("ab", compression=name)
    buffer = noise(RAGGED)
    tree = {"gradient": buffer, "buffer": NonGradient(buffer)}
    for _ in range(2):
        calls = (peer.aggregate(tree, scalars={"loss": 0.1234567891}) for peer in (a, b))
        result, _ = await asyncio.gather(*calls)
        assert not np.array_equal(result.gradients["gradient"], buffer)
        np.testing.assert_array_equal(result.gradients["buffer"], buffer)
        assert result.scalars == {"loss": 0.1234567891}


@pytest.mark.parametrize(
    ("name", "per_value"),
    [("bf16", 2), ("fp16", 2), ("int8", 1 + 4 / 256), ("int4", 0.5 + 4 / 128), ("topk:0.01", 0.06)],
)
async def test_a_value_takes_the_stated_bytes_each_way(coordinator, join, relay, name, per_value):
    proxy = relay(coordinator(compression=name).url)
    peer, expected = await join(proxy.url, "a"), per_value * STREAMED
    for after, reached in ((0.99 * expected, 1), (1.01 * expected + 2000, 0)):
        marks = [proxy.stall(stream, int(after)) for stream in ("upload", "download")]
        for mark in marks:
            mark.release()
        await peer.aggregate(noise(STREAMED))
        assert [mark.hits for mark in marks] == [reached] * 2


async def test_a_sum_beyond_float32_is_delivered_once_clipped(group):
    _, *peers = await group("abc", compression="int8", aggregation="sum", gradient_clipping=2)
    for _ in range(2):
        result, *_ = await step(peers, [full(400, 3e38)] * 3)
        np.testing.assert_allclose(result.gradients, 0.1, rtol=1e-5)


@pytest.mark.parametrize(
    "value",
    ["int2", "", "topk", "topk:0", "topk:1.5", "topk:-0.1", "topk:nan", "topk:1%", "int8:2"],
)
def test_an_unknown_compression_is_refused_with_the_choices(value):
    with pytest.raises(gradnet.ConfigError, match="none, bf16, fp16, int8, int4 or topk:FRACTION"):
        gradnet.BackwardPassConfig(compression=value)


def test_a_compression_may_be_written_in_any_case():
    assert gradnet.BackwardPassConfig(compression="TopK:.5").compression == "topk:0.5"
