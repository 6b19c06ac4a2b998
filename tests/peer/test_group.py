"""`average`, `is_leader` and the warning of equal gradients, over real sockets."""

import asyncio
import math

import numpy as np
import pytest

import gradnet
from tests.support.group import INLINE, STREAMED, begin, noise, step


async def test_averages_are_matched_in_order_and_are_no_steps(group):
    hub, a, b = await group("ab")
    await step([a, b], [1.0, 2.0])
    before = a.position

    async def evaluate(peer, values, weight):
        with peer.away():
            first = await peer.average(values, weight=weight)
        return first, await peer.average({"loss": weight, "void": 1}, weight=weight - 1)

    ours, theirs = await asyncio.gather(
        evaluate(a, {"loss": 1, "own": np.float32(7)}, 1), evaluate(b, {"loss": 5}, 3)
    )
    assert ours == theirs == ({"loss": 4.0, "own": 7.0}, {"loss": 3.0, "void": 1.0})
    assert (a.position, hub.stats()["step"]) == (before, 1)


async def test_an_average_that_only_the_leader_asks_for_does_not_deadlock(group):
    _, a, b = await group("ab")
    waiting = begin(b, 2.0)
    assert await a.average({"loss": 1}) == {"loss": 1.0}
    assert math.isnan((await a.average({"loss": 1}, weight=0))["loss"])
    assert (await a.aggregate(1.0)).contributors == (await waiting).contributors == ["a", "b"]


async def test_a_call_that_timed_out_keeps_its_place(group):
    _, a, b = await group("ab")
    with pytest.raises(gradnet.StepTimeoutError):
        await a.average({"x": 1}, timeout=0)
    assert await b.average({"x": 3}) == {"x": 2.0}
    assert await asyncio.gather(a.average({"y": 0}), b.average({"y": 2})) == [{"y": 1.0}] * 2


@pytest.mark.parametrize("values", [None, 1.0, {"x": "1"}, {1: 1}])
def test_bad_values_are_refused_and_use_up_no_turn(coordinator, values):
    with gradnet.connect(coordinator().url) as peer:
        with pytest.raises(gradnet.GradientError):
            peer.average(values)
        assert peer.average({"x": 2}) == {"x": 2.0}


async def test_an_average_and_the_leader_survive_a_restart(group, coordinator, tmp_path):
    hub, z, a = await group("za", state_dir=tmp_path)
    await step([z, a], [1.0, 2.0])
    waiting = asyncio.create_task(a.average({"x": 1}))
    await asyncio.to_thread(hub.stop)
    coordinator(listen=hub.url.removeprefix("http://"), state_dir=tmp_path)
    assert await z.average({"x": 3}) == await waiting == {"x": 2.0}
    await step([z, a], [1.0, 2.0])
    assert (z.is_leader, a.is_leader) == (True, False)


async def test_one_peer_ends_as_the_leader_in_whichever_order_they_close(group):
    _, a, b, c = await group("abc")
    assert [peer.is_leader for peer in (a, b, c)] == [True, False, False]
    await a.close()
    await step([b, c], [1.0, 2.0])
    await b.close()
    await c.average({})
    assert (b.is_leader, c.is_leader) == (True, False)


@pytest.mark.parametrize(
    ("size", "compression"), [(INLINE, "none"), (STREAMED, "none"), (INLINE, "topk:0.01")]
)
async def test_peers_with_equal_gradients_are_named_once(group, caplog, size, compression):
    _, *peers = await group("abcde", compression=compression)
    zeros = np.zeros(size, np.float32)
    for number in range(5):
        equal = noise(size, number)
        await step(peers, [equal, noise(size, 9), equal, zeros, zeros])
    warnings = [r for r in caplog.records if "equal gradients" in r.message]
    assert sorted(r.name for r in warnings) == ["gradnet.coordinator", *["gradnet.peer"] * 2]
    assert all("manual_seed" in r.message and " b " not in r.message for r in warnings)
