"""Peers that come and go in good order."""

import asyncio

import pytest

import gradnet
from tests.support.group import begin, full, handed_in, step
from tests.support.waiting import until_async


async def test_peers_with_unequal_numbers_of_batches_both_finish(group, size):
    hub, a, b = await group("ab", timeout="1h")

    async def train(peer, batches):
        async with peer:
            return [(await peer.aggregate(full(size, 1))).contributors for _ in range(batches)]

    short, long = await asyncio.gather(train(a, 5), train(b, 8))
    assert short == [["a", "b"]] * 5
    assert long == short + [["b"]] * 3
    stats = hub.stats()
    assert (stats["completed_steps"], stats["failed_steps"], stats["lost_peers"]) == (8, 0, 0)


async def test_the_run_pauses_visibly_below_min_peers_and_resumes(group, join, size, caplog):
    hub, a, b = await group("ab", min_peers=2)
    await step([a, b], [full(size, 1)] * 2)
    await b.close()
    paused = begin(a, full(size, 1))
    await handed_in(hub, "a", 2)
    stats = hub.stats()
    assert (stats["state"], stats["committed_steps"]) == ("paused", 1)
    assert "1 of min_peers=2" in stats["waiting"]["reason"]
    await until_async(lambda: any(r.name == "gradnet.peer" for r in caplog.records))
    assert "paused" in caplog.text
    c = await join(hub.url, "c")
    await c.missed()
    assert (await c.aggregate(full(size, 3))).contributors == ["a", "c"]
    assert ((await paused).gradients == 2).all()
    assert hub.stats()["state"] == "running"


async def test_a_cancelled_task_leaves_and_the_others_go_on(group, size):
    hub, a, b, c = await group("abc", timeout="1h", heartbeat_timeout="1h")

    async def train():
        async with c:
            await c.aggregate(full(size, 100))

    task = asyncio.create_task(train())
    await handed_in(hub, "c")
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    result, _ = await step([a, b], [full(size, 1)] * 2)
    assert (result.gradients == 1).all()
    assert hub.get("/peers")[2]["state"] == "left"


async def test_closing_ends_a_call_under_way_and_refuses_later_ones(group, size):
    hub, a, _ = await group("ab")
    waiting = begin(a, full(size, 1))
    await handed_in(hub, "a")
    await a.close()
    for call in (waiting, a.aggregate(full(size, 1))):
        with pytest.raises(gradnet.DisconnectedError, match="a is closed"):
            await call


async def test_a_coordinator_that_stops_tells_a_waiting_peer(group, size):
    hub, a, _ = await group("ab")
    waiting = begin(a, full(size, 1))
    await handed_in(hub, "a")
    await asyncio.to_thread(hub.stop)
    with pytest.raises(gradnet.DisconnectedError, match="the coordinator was stopped"):
        await waiting


async def test_one_coordinator_serves_job_after_job(group, join, size):
    hub, first = await group("a")
    await first.aggregate(full(size, 1))
    await first.close()
    assert (hub.stats()["state"], hub.stats()["committed_steps"]) == ("idle", 1)
    second = await join(hub.url, "a")
    assert (await second.aggregate({"other": full(size + 1, 1)})).step == 1
    assert hub.stats()["run_id"] == second.run_id != first.run_id
