"""Losing a reducer costs an attempt before the commit, and nothing after it."""

import pytest

from gradnet.protocol import messages as m
from gradnet.protocol.coordinator.attempts import MAX_REDUCER_FAILURES
from gradnet.protocol.fields import Contact, Position, Sketch
from gradnet.settings.timing import MIN_RATE
from tests.protocol.network_scene import RATE, NetworkScene


def under_way(reducers="r", **settings):
    """Two peers upload to the coordinator and to dedicated reducers."""
    stated = dict.fromkeys([*reducers, *"ab"], RATE)
    scene = NetworkScene("", "ab", reducers, stated, bandwidth=8 * RATE, timeout=2, **settings)
    scene.begin("a", "b")
    assert scene.fractions.keys() == {"coordinator", *reducers}
    return scene


def retained(scene, step):
    return scene.history.get(step) is not None


def finish(scene):
    scene.reduce()
    scene.download("a", "b")


@pytest.mark.parametrize("reduced", [False, True])
def test_a_reducer_lost_before_the_commit_costs_an_attempt_and_no_contribution(reduced):
    scene = under_way()
    if reduced:
        scene.reduce()
        scene.download("a")
    scene.crash("r")
    assert scene.fractions == {"coordinator": 1}
    finish(scene)
    assert (scene.results("b"), scene.last("b").attempt) == (["ab"], 2)
    assert scene.stats.failed_steps == 0


def test_a_frozen_reducer_is_named_and_holds_the_step_for_heartbeat_timeout():
    scene = under_way()
    scene.upload("a", "b")
    scene.wait(4.8, silent="r")
    assert scene.stats.waiting.reason == "waiting for the uploads to r"
    scene.wait(0.4, silent="r")
    assert scene.dismissal("r").code == "retry"
    assert scene.fractions == {"coordinator": 1}


@pytest.mark.parametrize(("rate", "attempt"), [(MIN_RATE, 1), (0, 2)])
def test_a_stall_at_a_remote_reducer_costs_that_reducer_and_no_contribution(rate, attempt):
    scene = under_way()
    awaited = scene.order.contributors[1:]
    for second in (1, 2):
        scene.say("r", m.UploadProgress(1, 1, 1.0, (2**20, rate * second), awaited))
    assert ("r" in scene.fractions) == (attempt == 1)
    finish(scene)
    assert (scene.results("b"), scene.last("b").attempt) == (["ab"], attempt)


def test_a_result_that_all_members_hold_is_not_collected():
    scene = under_way()
    finish(scene)
    assert scene.results("a") == ["ab"]
    assert not scene.got("r", m.UploadShare)
    assert not retained(scene, 1)


def test_a_step_commits_only_once_a_member_without_the_result_can_fetch_it():
    scene = under_way()
    scene.join("c")
    finish(scene)
    assert scene.results("a") == []
    assert scene.stats.waiting.peers == ["r"]
    scene.collect()
    assert scene.results("c") == ["ab"]
    assert retained(scene, 1)


def test_results_are_collected_for_a_vanished_peer_that_has_no_state():
    scene = under_way()
    scene.join("c")
    scene.crash("c")
    scene.wait(scene.config.heartbeat_timeout + 1)
    finish(scene)
    scene.collect()
    scene.begin("a", "b")
    assert scene.collection


def test_a_damaged_download_is_fetched_and_a_damaged_collection_is_made_anew():
    scene = under_way()
    scene.reduce()
    scene.download("a")
    scene.download("b", damaged=True)
    scene.collect(damaged=True)
    assert (scene.results("a"), scene.plan.attempt) == ([], 2)


def test_a_share_that_never_reaches_the_coordinator_costs_its_reducer_the_next_attempt():
    scene = under_way()
    scene.join("c")
    finish(scene)
    scene.wait(2.1)
    assert scene.fractions == {"coordinator": 1}


def test_after_some_failures_at_reducers_the_coordinator_does_the_step_alone():
    scene = under_way("rstuv")
    for reducer in "rstuv"[:MAX_REDUCER_FAILURES]:
        scene.interrupt("a", reducer)
    assert scene.fractions == {"coordinator": 1}
    finish(scene)
    assert scene.results("a") == ["ab"]


def test_a_peer_whose_download_from_a_reducer_stalls_is_awaited_in_the_next_step():
    scene = under_way()
    scene.reduce()
    scene.download("a")
    scene.wait(2.2)
    scene.collect()
    scene.begin("a")
    assert scene.stats.waiting.reason == "waiting for b to hand in"


def test_time_spent_waiting_for_a_reducer_that_is_then_lost_counts_against_no_peer():
    scene = under_way()
    scene.reduce()
    scene.wait(1.9)
    scene.crash("r")
    scene.wait(1, awaited="b")
    finish(scene)
    assert scene.results("a") == ["ab"]


def test_a_founder_that_dials_its_donor_in_vain_is_still_awaited_and_gets_the_relay():
    scene = NetworkScene(start_peers=2, timeout=2)
    scene.join("a", "b", stateful=True, contact=Contact(("0.0.0.0", 1)))
    for number, name in enumerate("ab"):
        scene.hand_in(name, sketch=Sketch(number, number, bytes(32)))
    scene.say("b", m.NeedState())
    scene.say("a", m.Snapshot(1, Position(), 1, 0))
    assert scene.last("b", m.Snapshot).route
    scene.wait(scene.config.heartbeat_timeout)
    scene.say("b", m.TransferBroke(1, "it timed out"))
    assert scene.last("a", m.SnapshotRequest) == m.SnapshotRequest(2, joiner=None)
    assert scene.stats.waiting.reason == "waiting for b to hand in"
