"""A peer whose loop hangs while its heartbeat goes on, and a coordinator that stands still."""

import signal

import pytest

from tests.resilience.learners import assert_one_model, finish, train
from tests.resilience.test_jobs import checkpoint
from tests.support.waiting import until_async


@pytest.fixture
def deserted(coordinator, learner):
    """`h` stops calling after step 2. `a` trains on to step 9 and goes, having saved at step 5."""

    async def start(**settings):
        hub = coordinator(timeout=1, heartbeat_timeout=2, **settings)
        a, h = [await learner(hub.url, name) for name in "ah"]
        await train([a, h], 2)
        await train([a], 5)
        saved = checkpoint(a)
        await train([a], 9)
        await a.peer.close()
        await until_async(lambda: "the loop of h seems hung" in hub.stats()["summary"])
        assert hub.stats()["summary"].startswith("No peer is training")
        assert [peer["name"] for peer in hub.get("/peers") if peer["hung"]] == ["h"]
        return hub, a, h, saved

    return start


async def test_a_later_checkpoint_takes_over_and_the_hung_peer_follows_once_it_wakes(
    deserted, learner
):
    hub, a, h, saved = await deserted()
    both = [await learner(hub.url, "fresh"), await learner(hub.url, "b", **saved)]
    await finish([each.start() for each in both])
    assert_one_model(both, gone=[a])

    for each in both:
        each.last = h.last
    await finish([each.start() for each in (*both, h)])
    assert_one_model([*both, h], gone=[a])


async def test_a_slow_peer_catches_up_though_its_successor_has_gone(deserted, learner):
    hub, a, h, saved = await deserted()
    b = await learner(hub.url, "b", **saved)
    await train([b], 12)
    await b.peer.close()
    await train([h], 13)
    assert_one_model([h], gone=[a, b])
    assert h.model.loads == 0


async def test_without_the_results_since_the_checkpoint_a_new_run_starts_from_it(deserted, learner):
    hub, a, _, saved = await deserted(retain_steps=2, start_peers=2)
    b = await learner(hub.url, "b", **saved)
    await train([b], 7)
    a.contributors = {step: names for step, names in a.contributors.items() if step <= 5}
    assert_one_model([b], gone=[a])
    assert b.peer.run_id != a.peer.run_id


async def test_a_coordinator_that_was_frozen_blames_nobody(daemon, learner, size, caplog):
    hub = daemon(heartbeat_timeout=2)
    peers = [await learner(hub.url, name, size) for name in "ab"]
    await train(peers, 2)
    for each in peers:
        each.start()
    hub.signal(signal.SIGSTOP)
    await until_async(lambda: caplog.text.count("is dialling the coordinator again") >= 2)
    hub.signal(signal.SIGCONT)
    await finish(peers)
    assert_one_model(peers)
    stats = hub.stats()
    assert (stats["lost_peers"], stats["failed_steps"], stats["stragglers"]) == (0, 0, [])
    assert not {event["kind"] for event in hub.get("/events")} & {"lost", "left_out", "straggling"}
    hub.expect("the coordinator stood still for")
