"""The coordinator is killed or stopped, and another takes its place."""

import asyncio
import random
import signal

import pytest

import gradnet
from gradnet.protocol.coordinator.state import CoordinatorState
from tests.resilience.learners import assert_one_model, finish, train
from tests.support.group import STREAMED, handed_in
from tests.support.waiting import until_async


@pytest.fixture(params=["journal", "no journal"])
def settings(request, tmp_path):
    return {"state_dir": tmp_path} if request.param == "journal" else {}


async def test_after_kill_9_at_any_moment_steps_and_counters_continue(
    daemon, restart, learner, settings, size
):
    hub = daemon(**settings)
    peers = [await learner(hub.url, name, size) for name in "abc"]
    await train(peers, 2)
    run_id = hub.stats()["run_id"]
    for each in peers:
        each.start(pause=0)
    await asyncio.gather(*(each.contributes() for each in peers))
    await asyncio.sleep(random.uniform(0, 0.02))  # Any moment will do.
    hub = restart(hub, **settings)
    await finish(peers)
    assert_one_model(peers)
    stats, last = hub.stats(), peers[0].peer.step
    assert (stats["run_id"], stats["step"], stats["committed_steps"]) == (run_id, last, last)
    assert stats["total_weight"] == sum(map(len, peers[0].contributors.values()))
    assert stats["participating_peers"] == 3
    if settings:
        assert hub.get(f"/steps/{max(1, last - 999)}")["layer_norms"]


@pytest.mark.parametrize(
    ("settings", "first_back"),
    [("journal", "b"), ("no journal", "a"), ("no journal", "b")],
    indirect=["settings"],
)
async def test_a_result_that_only_one_peer_got_is_applied_once_by_all(
    daemon, restart, learner, relay, settings, size, first_back
):
    hub = daemon(heartbeat_timeout="1m", **settings)
    links = {name: relay(hub.url) for name in "ab"}
    a, b = [await learner(links[name].url, name, size, state=None) for name in "ab"]
    await train([a, b], 2)
    # On the streamed path the plan must pass. It is shorter than this, and a commit is longer.
    unheard = links["b"].swallow("replies", after=170)
    call = asyncio.create_task(b.step())
    assert (await a.step()).contributors == ["a", "b"]
    await until_async(lambda: unheard.hits)
    assert b.peer.step == 2
    for link in links.values():
        link.unplug()
    hub = restart(hub, heartbeat_timeout="1m", **settings)
    links[first_back].plug_in()
    await until_async(lambda: hub.stats()["members"])
    for link in links.values():
        link.plug_in()
    assert ((await call).step, b.last_included) == (3, 3)
    await train([a, b], 5)
    assert_one_model([a, b])


async def test_a_stateless_peer_that_is_behind_is_replayed_from_the_journal(
    daemon, restart, learner, relay, tmp_path
):
    hub = daemon(state_dir=tmp_path)
    link = relay(hub.url)
    a = await learner(hub.url, "a", STREAMED, state=None)
    b = await learner(link.url, "b", STREAMED, state=None)
    await train([a, b], 1)
    link.stall("fetch")
    with b.peer.away():
        await train([a], 4)
        restart(hub, state_dir=tmp_path)
        link.unplug()
        link.plug_in()
    await finish([a.start(), b.start()])
    assert_one_model([a, b])


async def test_sigterm_to_a_coordinator_with_a_journal_makes_peers_wait(
    daemon, restart, learner, tmp_path
):
    hub = daemon(state_dir=tmp_path)
    a, b = [await learner(hub.url, name) for name in "ab"]
    await train([a, b], 2)
    call = asyncio.create_task(a.step())
    await handed_in(hub, "a", 3)
    hub.signal(signal.SIGTERM)
    assert await asyncio.to_thread(hub.wait) == 0
    restart(hub, state_dir=tmp_path)
    await b.step()
    assert (await call).contributors == ["a", "b"]


async def test_a_peer_whose_dial_is_swallowed_is_back_for_the_first_step(
    coordinator, restart, learner, relay, tmp_path
):
    settings = {"state_dir": tmp_path, "heartbeat_timeout": 8}
    hub = coordinator(**settings)
    link = relay(hub.url)
    a, b = await learner(hub.url, "a"), await learner(link.url, "b")
    await train([a, b], 1)
    link.unplug()
    await asyncio.to_thread(restart, hub, **settings)
    swallowed = link.swallow("control")
    link.plug_in()
    results = await asyncio.gather(a.step(), b.step())
    assert swallowed.hits == 1
    assert [(result.step, result.contributors) for result in results] == [(2, ["a", "b"])] * 2


async def test_peers_of_a_coordinator_that_was_stopped_without_a_journal_are_told(
    coordinator, learner
):
    hub = coordinator()
    a = await learner(hub.url, "a")
    await a.step()
    await asyncio.to_thread(hub.stop)
    with pytest.raises(gradnet.DisconnectedError, match="the coordinator was stopped"):
        await a.step()


async def test_a_coordinator_whose_clock_fails_ends_and_its_peers_find_the_next(
    coordinator, restart, learner, monkeypatch
):
    hub = coordinator()
    a = (await learner(hub.url, "a")).start()
    await a.contributes()
    with monkeypatch.context() as patch:
        patch.setattr(CoordinatorState, "tick", lambda *_: 1 / 0)
        await until_async(lambda: not hub.stats()["members"])
    with pytest.raises(ZeroDivisionError):
        hub.stop()
    restart(hub)
    await finish([a])
    assert_one_model([a])


async def test_a_peer_that_waits_for_its_coordinator_can_be_closed(coordinator, learner, tmp_path):
    hub = coordinator(state_dir=tmp_path)
    tasks = asyncio.all_tasks()
    a = await learner(hub.url, "a")
    await a.step()
    await asyncio.to_thread(hub.stop)
    with pytest.raises(gradnet.StepTimeoutError, match="dialling the coordinator again"):
        await a.step(timeout="100ms")
    await a.peer.close()
    assert asyncio.all_tasks() <= tasks
