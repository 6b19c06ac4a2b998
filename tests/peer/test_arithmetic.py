"""The numbers that come back, against float64."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from tests.support.group import assert_mean, assert_one_answer, begin, full, handed_in, noise, step


async def test_fedavg_weighs_each_peer_by_its_samples(group, size):
    _, *peers = await group("ba")
    results = await step(peers, [full(size, 0), full(size, 2)], [100, 300])
    for result in results:
        np.testing.assert_array_equal(result.gradients, full(size, 1.5))
        assert (result.step, result.contributors, result.weight) == (1, ["a", "b"], 400)
        assert (result.included, result.skipped, result.resynced) == (True, False, False)


@pytest.mark.parametrize("bound", [None, 0.5, 1e9])
@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"aggregation": "fedavg"}, [1 / 108, 7 / 108, 100 / 108]),
        ({"aggregation": "mean"}, [1 / 3] * 3),
        ({"aggregation": "sum"}, [1, 1, 1]),
        ({"aggregation": "weighted_mean", "peer_weights": "a=5,b=2"}, [5 / 8, 2 / 8, 1 / 8]),
    ],
    ids=["fedavg", "mean", "sum", "weighted_mean"],
)
async def test_each_aggregation_matches_float64(group, size, settings, factors, bound):
    _, *peers = await group("abc", gradient_clipping=bound, **settings)
    gradients = [noise(size, seed) for seed in range(3)]
    results = await step(peers, gradients, [1, 7, 100])
    expected = np.array(factors) @ np.array(gradients, np.float64)
    norm = np.linalg.norm(expected)
    scale = min(1, bound / norm) if bound else 1
    np.testing.assert_allclose(results[0].gradients / scale, expected, rtol=1e-5, atol=1e-6)
    assert results[0].grad_norm == pytest.approx(norm, rel=1e-5)
    assert results[0].weight == 108
    assert_one_answer(results)


async def test_the_order_of_arrival_changes_no_bit(group, size):
    gradients = {name: noise(size, seed) * 10**seed for seed, name in enumerate("abc")}
    results = []
    for order in itertools.islice(itertools.permutations("abc"), 0, None, 2):
        hub, *peers = await group(order)
        calls = []
        for weight, peer in ((ord(peer.name), peer) for peer in peers):
            calls.append(begin(peer, gradients[peer.name], weight=weight))
            await handed_in(hub, peer.name)
        results += [await call for call in calls]
    assert_one_answer(results)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
async def test_the_mean_of_the_largest_finite_values_is_finite(group, size, dtype):
    _, *peers = await group("abc")
    largest = np.full(size, ml_dtypes.finfo(dtype).max, dtype)
    result, *_ = await step(peers, [largest] * 3)
    assert not result.skipped
    assert result.gradients.tobytes() == largest.tobytes()


@pytest.mark.parametrize(("poison", "where"), [(np.nan, -1), (np.inf, 0), (-np.inf, 500)])
async def test_a_non_finite_contribution_is_left_out_whole(group, size, poison, where):
    hub, *peers = await group("abc")
    gradients = [noise(size, seed) for seed in range(3)]
    gradients[1][where] = poison
    results = await step(peers, gradients, [1, 5, 3])
    assert_one_answer(results)
    assert_mean(results[1], gradients[::2], [1, 3])
    assert [result.included for result in results] == [True, False, True]
    assert (results[1].contributors, results[1].weight) == (["a", "c"], 4)
    assert "NaN" in hub.get("/steps/1")["peers"]["b"]["reason"]
    assert (await step(peers, [noise(size)] * 3))[0].contributors == ["a", "b", "c"]


@pytest.mark.parametrize(("value", "weight"), [(np.nan, 1), (1, 0)], ids=["nan", "no weight"])
async def test_a_step_with_nothing_usable_is_skipped(group, size, value, weight):
    hub, *peers = await group("ab")
    for result in await step(peers, [full(size, value)] * 2, [weight] * 2):
        assert (result.step, result.skipped, result.grad_norm) == (1, True, 0)
        np.testing.assert_array_equal(result.gradients, full(size, 0), strict=True)
    assert hub.stats()["skipped_steps"] == 1
    assert not (await step(peers, [full(size, 1)] * 2))[0].skipped


async def test_scalars_take_the_weighted_mean_and_bypass_clipping(group, size):
    _, a, b = await group("ab", gradient_clipping=1e-3)
    first = begin(a, full(size, 1), weight=1, scalars={"loss": 8, "own": np.float32(2)})
    second = await b.aggregate(full(size, 1), weight=3, scalars={"loss": 4.0})
    assert (await first).scalars == second.scalars == {"loss": 5, "own": 2}
    assert second.grad_norm == pytest.approx(size**0.5)


async def test_repeated_nan_gets_no_advice_about_being_late(group, size, caplog):
    _, *peers = await group("ab")
    for _ in range(4):
        await step(peers, [full(size, 1), full(size, np.nan)])
    assert "NaN or infinity" in caplog.text
    assert "times in a row" not in caplog.text
