"""Each result once and in order: timeouts, lateness, joining a running group, retention."""

import asyncio
import threading

import numpy as np
import pytest

import gradnet
from gradnet.tensors.packing import Packed
from tests.support.group import assert_one_answer, begin, full, handed_in, noise, step
from tests.support.waiting import until_async


async def run_alone(peer, size, steps):
    return [await peer.aggregate(noise(size, seed)) for seed in range(steps)]


@pytest.mark.parametrize("ending", ["timeout", "cancellation"])
async def test_an_abandoned_contribution_commits_as_it_was_and_comes_next(group, size, ending):
    hub, a, b = await group("ab")
    given = full(size, 1)
    call = begin(a, given, timeout=0.01 if ending == "timeout" else None)
    await handed_in(hub, "a")
    if ending == "cancellation":
        call.cancel()
    with pytest.raises(gradnet.StepTimeoutError if ending == "timeout" else asyncio.CancelledError):
        await call
    given[:] = 100
    theirs = await b.aggregate(full(size, 3))
    ours = await a.aggregate(given)
    assert_one_answer([ours, theirs])
    assert ours.included
    assert (ours.gradients == 2).all()
    assert await a.missed() == []


async def test_a_large_gradient_is_copied_off_the_loop_after_a_timeout(group, monkeypatch):
    _, a, b = await group("ab")
    threads, detach = [], Packed.detach
    monkeypatch.setattr(
        Packed, "detach", lambda p: threads.append(threading.get_ident()) or detach(p)
    )
    given = full(5_000_000, 1)
    with pytest.raises(gradnet.StepTimeoutError, match=r"within 0\.01 s"):
        await a.aggregate(given, timeout="10ms")
    given[:] = 3
    assert ((await b.aggregate(given)).gradients == 2).all()
    assert [thread == threading.get_ident() for thread in threads] == [False]


async def test_calling_again_after_a_timeout_does_not_count_twice(group, size):
    _, a, b = await group("ab", aggregation="sum")
    with pytest.raises(TimeoutError, match="may still commit"):
        await a.aggregate(full(size, 1), timeout=0)
    results = await step([a, b], [full(size, 100), full(size, 2)])
    assert (results[0].gradients == 3).all()


async def test_a_late_peer_costs_one_wait_and_gets_every_result(group, size):
    hub, a, late = await group("ab", timeout="200ms")
    results = await run_alone(a, size, 3)
    assert [sorted(record["peers"]) for record in hub.get("/steps")] == [["a", "b"], ["a"], ["a"]]
    seen = [await late.aggregate(full(size, 1000))]
    while late.step < 3:
        seen += [result async for result in late.missed()]
        await asyncio.sleep(0)
    for pair in zip(results, seen, strict=True):
        assert_one_answer(pair)
    assert not any(result.included for result in seen)
    assert hub.stats()["total_steps"] == 3
    await until_async(lambda: hub.get("/peers")[1]["state"] == "active")


async def test_a_joiner_is_replayed_from_the_first_step_and_then_awaited(group, join, size):
    hub, a = await group("a")
    results = [await a.aggregate({"w": (noise(size, seed),)}) for seed in range(3)]
    b = await join(hub.url, "b")
    assert (b.step, b.run_id) == (0, a.run_id)
    replayed = await b.missed()
    np.testing.assert_equal([r.gradients for r in replayed], [r.gradients for r in results])
    assert [r.digest for r in replayed] == [r.digest for r in results]
    assert (await step([a, b], [results[0].gradients] * 2))[0].contributors == ["a", "b"]


async def test_a_replay_has_the_clipped_and_the_skipped_results(group, join, size):
    hub, a = await group("a", gradient_clipping=1)
    results = [await a.aggregate(noise(size), weight=weight) for weight in (1, 0, 1)]
    replayed = await (await join(hub.url, "b")).missed()
    assert [result.skipped for result in replayed] == [False, True, False]
    for pair in zip(results, replayed, strict=True):
        assert_one_answer(pair)


@pytest.mark.parametrize(("from_step", "expected"), [(2, [2, 3]), (4, []), ("latest", [])])
async def test_from_step_names_the_first_result(group, join, size, from_step, expected):
    hub, a = await group("a")
    await run_alone(a, size, 3)
    b = await join(hub.url, "b", from_step=from_step)
    assert [result.step for result in await b.missed()] == expected
    result, _ = await step([b, a], [noise(size)] * 2)
    assert (result.step, result.included) == (4, True)


@pytest.mark.parametrize("limit", ["retain_steps", "retain_bytes"])
async def test_a_joiner_beyond_retention_is_refused_with_the_cures(group, join, size, limit):
    hub, a = await group("a", **{limit: 3 if limit == "retain_steps" else 3 * 4 * size})
    await run_alone(a, size, 5)
    stats = hub.stats()
    assert (stats["retained_from"], stats["retained_bytes"]) == (3, 3 * 4 * size)
    with pytest.raises(gradnet.OutOfStepError, match=r"state=.*from_step=.*start_peers"):
        await join(hub.url, "b")
    b = await join(hub.url, "b", from_step=3)
    assert [result.step for result in await b.missed()] == [3, 4, 5]


async def test_a_second_call_at_the_same_time_is_refused(group):
    hub, a, b = await group("ab")
    first = begin(a, full(2, 1))
    await handed_in(hub, "a")
    with pytest.raises(gradnet.GradnetError, match="one call at a time"):
        await a.aggregate(full(2, 100))
    await b.aggregate(full(2, 3))
    assert list((await first).gradients) == [2, 2]
