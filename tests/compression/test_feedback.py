"""What a codec leaves out arrives later, once, whatever happens in between."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

import gradnet
from tests.compression.support import CODECS, ERROR, QUANTIZERS, RAGGED
from tests.support.group import STREAMED, begin, handed_in, noise, step
from tests.support.waiting import until_async

TOPK = "topk:0.55"
"""So large a fraction is delivered unrounded, so the accounts balance up to float32 rounding."""


def mean(gradients, weights=None):
    return np.average(np.array(gradients, np.float64), axis=0, weights=weights)


async def flushed(peers, like, weights=None):
    """The sum of the results of many steps of zeros: all that the residuals held."""
    zeros = [np.zeros_like(like)] * len(peers)
    results = [(await step(peers, zeros, weights))[0].gradients for _ in range(24)]
    return np.sum(results, axis=0, dtype=np.float64)


async def assert_balanced(peers, results, expected, weights=None):
    total = np.sum([r.gradients for r in results], axis=0, dtype=np.float64)
    total += await flushed(peers, results[0].gradients, weights)
    np.testing.assert_allclose(total, expected, atol=2e-5)


@pytest.mark.parametrize("name", QUANTIZERS)
async def test_a_quantizers_errors_do_not_add_up_over_the_steps(group, name):
    _, *peers = await group("abc", compression=name)
    gradients, weights, steps = [noise(RAGGED, seed) for seed in range(3)], [1, 7, 100], 100
    results = [(await step(peers, gradients, weights))[0].gradients for _ in range(steps)]
    first, overall = (
        np.linalg.norm(found - mean(gradients, weights)) for found in (results[0], mean(results))
    )
    assert 0 < overall < first / 8
    assert np.abs(results[0] - mean(gradients, weights)).max() < 2 * 5 * ERROR[name]


@pytest.mark.parametrize("aggregation", ["fedavg", "mean", "sum"])
async def test_all_arrives_though_the_weights_are_unequal_and_change(group, aggregation):
    _, *peers = await group("abc", compression=TOPK, aggregation=aggregation)
    results, expected = [], 0
    for number, weights in enumerate([[1, 7, 100], [100, 1, 1], [3, 3, 3], [0.5, 40, 2]] * 2):
        gradients = [noise(RAGGED, [number, seed]) for seed in range(3)]
        results.append((await step(peers, gradients, weights))[0])
        true = mean(gradients, weights if aggregation == "fedavg" else None)
        expected += true * (3 if aggregation == "sum" else 1)
    assert np.count_nonzero(results[0].gradients) == pytest.approx(RAGGED * 0.55, abs=3)
    await assert_balanced(peers, results, expected)


async def test_all_arrives_within_rounding_when_a_result_has_more_values_than_each_sent(group):
    _, *peers = await group("abcd", compression="topk:0.1")
    gradients, weights = [noise(RAGGED, seed) for seed in range(4)], [2, 3, 3, 4]
    first, *_ = await step(peers, gradients, weights)
    assert 0.25 * RAGGED < np.count_nonzero(first.gradients) < 0.3 * RAGGED
    errors = first.gradients + await flushed(peers, gradients[0]) - mean(gradients, weights)
    assert np.abs(errors).max() < 0.05
    assert abs(errors.mean()) < 3e-4


@pytest.mark.parametrize("slight", [0, 1e-5, 1e-40])
async def test_a_peer_that_counts_for_next_to_nothing_keeps_its_residual_for_later(group, slight):
    _, *peers = await group("ab", compression=TOPK)
    gradients, plan = [noise(RAGGED, seed) for seed in range(2)], [[1, 1], [slight, 1], [1, 1]]
    results = [(await step(peers, gradients, weights))[0] for weights in plan]
    assert [result.contributors for result in results] == [["a", "b"]] * 3
    await assert_balanced(peers, results, sum(mean(gradients, weights) for weights in plan))


async def test_feedback_goes_on_when_a_peers_share_falls_for_good(group):
    _, *peers = await group("ab", compression=TOPK)
    gradients = [noise(RAGGED, seed) for seed in range(2)]
    first, _ = await step(peers, gradients)
    await assert_balanced(peers, [first], mean(gradients), weights=[1, 5000])


async def test_a_residual_follows_its_tensor_as_others_come_and_go(group):
    _, *peers = await group("ab", compression=TOPK)
    shapes = {"x": (9001, np.float32), "y": (5000, np.float32), "z": (4500, np.float64)}
    owed = {key: np.zeros(size) for key, (size, _) in shapes.items()}
    plan = [("xyz", "xyz"), ("y", "yz"), ("x", ""), ("", ""), ("z", "xy"), ("y", "y")]
    for number, present in enumerate([*plan, *[("xyz", "xyz")] * 24]):
        trees = [
            {
                key: noise(size, [number, seed, size]).astype(dtype) * (number < len(plan))
                if key in keys
                else None
                for key, (size, dtype) in shapes.items()
            }
            for seed, keys in enumerate(present)
        ]
        result, _ = await step(peers, trees, [1, 3])
        for key, found in result.gradients.items():
            assert (found is None) == (key not in "".join(present))
            for factor, values in ((0.25, trees[0][key]), (0.75, trees[1][key]), (-1, found)):
                owed[key] += 0 if values is None else factor * values
    assert max(np.abs(values).max() for values in owed.values()) < 2e-5


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
async def test_short_floats_are_fed_back_too(group, dtype):
    _, *peers = await group("ab", compression=TOPK)
    gradients = [noise(RAGGED, seed).astype(dtype) for seed in range(2)]
    first, _ = await step(peers, gradients)
    total = first.gradients.astype(np.float64) + await flushed(peers, gradients[0])
    np.testing.assert_allclose(total, mean(gradients), atol=3 * float(ml_dtypes.finfo(dtype).eps))


@pytest.mark.parametrize("stream", ["upload", "download"])
@pytest.mark.parametrize("name", ["int8", TOPK])
async def test_a_dropped_attempt_changes_no_bit(coordinator, join, relay, name, stream):
    async def run(broken):
        hub = coordinator(compression=name)
        proxy = relay(hub.url)
        peers = [await join(hub.url, "a"), await join(proxy.url, "b")]
        gradients = [noise(STREAMED, seed) for seed in range(2)]
        results = [await step(peers, gradients)]
        fault = broken and proxy.cut(stream, after=300_000)
        results += [await step(peers, gradients) for _ in range(2)]
        assert not broken or fault.hits
        return [result.gradients for pair in results for result in pair]

    np.testing.assert_array_equal(await run(broken=True), await run(broken=False))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", CODECS)
async def test_a_contribution_that_is_not_finite_leaves_no_trace(group, name, bad):
    async def run(second, weight):
        _, *peers = await group("ab", compression=name)
        await step(peers, good)
        middle, _ = await step(peers, [good[0], second], [1, weight])
        return middle, (await step(peers, good))[0]

    good = [noise(RAGGED, seed) for seed in range(2)]
    spoiled = good[1].copy()
    spoiled[-5] = bad
    found, expected = await run(spoiled, 1), await run(None, 0)
    assert found[0].contributors == ["a"]
    np.testing.assert_array_equal(*([r.gradients for r in pair] for pair in (found, expected)))


async def test_a_skipped_step_keeps_the_residuals(group):
    _, *peers = await group("ab", compression=TOPK)
    gradients = [noise(RAGGED, seed) for seed in range(2)]
    first, _ = await step(peers, gradients)
    assert (await step(peers, gradients, [0, 0]))[0].skipped
    assert (await step(peers, [gradient * np.nan for gradient in gradients]))[0].skipped
    await assert_balanced(peers, [first], mean(gradients))


async def test_a_contribution_that_came_too_late_is_never_delivered(group):
    _, a, b = await group("ab", compression=TOPK)
    gradients = [noise(RAGGED, seed) for seed in range(2)]
    first, _ = await step([a, b], gradients)
    async with b.away():
        second = await a.aggregate(gradients[0])
    late = await b.aggregate(100 * gradients[1])
    assert (late.step, late.included) == (2, False)
    await assert_balanced([a, b], [first, second], mean(gradients) + gradients[0])


async def test_a_contribution_that_commits_after_its_timeout_counts_once(group):
    hub, a, b = await group("ab", compression=TOPK)
    gradients = [noise(RAGGED, seed) for seed in range(2)]
    first, _ = await step([a, b], gradients)
    reused = gradients[0].copy()
    with pytest.raises(gradnet.GradnetError):
        await a.aggregate(reused, timeout=0.05)
    reused[:] = 100
    await handed_in(hub, "a", 2)
    second = await b.aggregate(gradients[1])
    assert (await a.aggregate(reused)).digest == second.digest
    await assert_balanced([a, b], [first, second], 2 * mean(gradients))


async def test_when_a_peer_is_lost_midway_the_others_residuals_hold(coordinator, join, relay):
    hub = coordinator(compression=TOPK)
    proxy = relay(hub.url)
    a, b = await join(hub.url, "a"), await join(hub.url, "b")
    gradients = [noise(STREAMED, seed) for seed in range(2)]
    async with gradnet.connect_async(proxy.url, name="c") as c:
        first, *_ = await step([a, b, c], [*gradients, np.zeros(STREAMED, np.float32)])
        stall = proxy.stall("upload", after=500_000)
        calls = asyncio.create_task(step([a, b], gradients))
        lost = begin(c, 100 * gradients[0])
        await until_async(lambda: stall.hits)
        lost.cancel()
        await asyncio.wait([lost])
    second, _ = await calls
    assert second.contributors == ["a", "b"]
    await assert_balanced([a, b], [first, second], (2 / 3 + 1) * mean(gradients))


async def test_values_that_cancel_between_peers_do_not_pile_up(group):
    _, a, b = await group("ab", compression="topk:0.01")
    opposed, common = np.zeros(8192, np.float32), np.full(8192, 0.05, np.float32)
    opposed[:82], common[:82] = 5, 0  # As many as a contribution has room for.
    results = [(await step([a, b], [common + opposed, common - opposed]))[0] for _ in range(300)]
    assert np.mean([result.gradients for result in results]) > 0.01
    await b.close()
    assert np.abs((await a.aggregate(common + opposed)).gradients).max() < 50
