"""With `target_weight`, peers accumulate until the group has enough."""

import asyncio

import numpy as np

from tests.support.group import assert_mean, assert_one_answer, full


async def accumulate(peer, gradient, seconds):
    """Take micro-batches of 8 samples until it is time to hand in."""
    weight = 0
    while not weight or not await peer.ready(weight):
        await asyncio.sleep(seconds)
        weight += 8
    return weight, await peer.aggregate(gradient, weight=weight)


async def test_fast_peers_give_more_and_slow_ones_still_count(group, size):
    _, *peers = await group("abc", target_weight=200)
    gradients, given = [full(size, value) for value in range(3)], np.zeros(3)
    for _ in range(3):
        work = map(accumulate, peers, gradients, [0, 0.002, 0.05])
        weights, results = zip(*await asyncio.gather(*work), strict=True)
        assert_one_answer(results)
        assert_mean(results[0], gradients, weights)
        assert results[0].weight == sum(weights) >= 200
        assert results[0].contributors == ["a", "b", "c"]
        given += weights
    assert given[0] > given[2]


async def test_without_a_target_a_peer_is_always_ready(group):
    _, a = await group("a")
    assert await a.ready(0)


async def test_a_peer_that_reports_micro_batches_is_not_timed_out(group):
    _, a, b = await group("ab", target_weight=240, timeout=1)
    call = asyncio.create_task(a.aggregate(full(2, 1)))
    await accumulate(b, full(2, 1), 0.05)
    assert (await call).contributors == ["a", "b"]
