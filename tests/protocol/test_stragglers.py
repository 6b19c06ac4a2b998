"""Who slows a run, and the sentence that says what it is doing."""

import pytest

from tests.protocol.scene import Scene


def steps(scene, count, **delays):
    """Each member hands in so many seconds after the last commit; by default after 0.1 s."""
    for _ in range(count):
        passed = 0.0
        for delay, name in sorted((delays.get(name, 0.1), name) for name in scene.members):
            scene.wait(delay - passed)
            passed = delay
            scene.hand_in(name)


def peers(scene):
    return {peer.name: peer for peer in scene.machine.run.roster.report()}


def kinds(scene, *wanted):
    return [(line.kind, line.peer) for line in scene.log if line.kind in wanted]


def test_the_peer_that_hands_in_late_is_named_with_what_it_costs():
    scene = Scene(*"abcd")
    steps(scene, 40, c=0.5)
    assert scene.stats.stragglers == ["c"]
    slow, other = peers(scene)["c"], peers(scene)["a"]
    assert (slow.straggling, other.straggling, other.waited_for) == ("compute", None, 0)
    assert slow.waited_for == pytest.approx(0.8, abs=0.01)
    assert (slow.compute_seconds, other.compute_seconds) == pytest.approx((0.5, 0.1))
    assert scene.stats.summary == (
        "Training at step 41 with 4 peers, 500 ms a step; c slows the run, which waits 80% of the "
        "time for it to hand in."
    )


def test_a_step_splits_into_compute_waiting_and_network():
    scene = Scene(*"ab")
    scene.hand_in_large(*"ab")
    scene.finish()
    scene.wait(0.3)
    scene.hand_in_large("a")
    scene.wait(0.5)
    scene.hand_in_large("b")
    scene.wait(0.2)
    record = scene.record(2)
    parts = (record.compute_seconds, record.waiting_seconds, record.network_seconds)
    assert parts == pytest.approx((0.3, 0.5, 0.2))


def test_a_slow_link_is_told_from_slow_compute():
    scene = Scene(*"abc")
    for _ in range(10):
        scene.hand_in_large(*"abc")
        scene.wait(0.4, starved="b")
        scene.finish()
    assert (scene.stats.stragglers, peers(scene)["b"].straggling) == (["b"], "network")


def test_nobody_is_blamed_when_peers_take_turns_at_being_last():
    scene = Scene(*"abcd")
    for turn in range(80):
        steps(scene, 1, **{"abcd"[turn % 4]: 0.3})
    assert not kinds(scene, "straggling")
    assert scene.stats.summary == (
        "Training at step 81 with 4 peers, 300 ms a step; 67% of that is waiting, last for d."
    )


def test_one_quick_peer_makes_no_stragglers_of_the_rest():
    scene = Scene(*"abcd")
    steps(scene, 21, b=0.5, c=0.5, d=0.5)
    assert not kinds(scene, "straggling")
    assert scene.stats.summary.endswith("; 80% of that is waiting, last for b, c, d.")


def test_a_slow_first_step_makes_no_straggler():
    scene = Scene(*"abc")
    steps(scene, 1, c=3)
    steps(scene, 20)
    assert not kinds(scene, "straggling")
    assert scene.stats.summary == "Training at step 22 with 3 peers, 100 ms a step."


def test_long_rounds_raise_no_alarm_before_their_length_is_known():
    scene = Scene(*"ab")
    steps(scene, 1, a=8, b=8)
    scene.wait(8)
    assert scene.stats.summary == "Training at step 2 with 2 peers; the last commit was 8.0 s ago."
    scene.hand_in(*"ab")
    scene.wait(8)
    assert scene.stats.summary == "Training at step 3 with 2 peers, 8.0 s a step."


def test_several_stragglers_are_listed_worst_first():
    scene = Scene(*"abcdef")
    steps(scene, 20, b=0.6, e=1.0)
    assert scene.stats.stragglers == ["e", "b"]
    assert scene.stats.summary.endswith("; e, b slow the run.")


def test_a_straggler_is_announced_once_and_so_is_its_recovery():
    scene = Scene(*"abc")
    steps(scene, 20, c=0.5)
    steps(scene, 300)
    assert kinds(scene, "straggling", "recovered") == [("straggling", "c"), ("recovered", "c")]
    assert not scene.stats.stragglers


def test_the_verdict_holds_through_steps_that_take_minutes():
    scene = Scene(*"abc", timeout=600)
    steps(scene, 4, a=60, b=60, c=150)
    scene.wait(60)
    assert kinds(scene, "straggling", "recovered") == [("straggling", "c")]


def test_a_straggler_that_has_gone_is_no_longer_blamed():
    scene = Scene(*"abc")
    steps(scene, 20, c=0.5)
    scene.crash("c")
    assert not scene.stats.stragglers
    assert peers(scene)["c"].straggling is None


def test_the_summary_follows_a_run_from_its_first_peer_to_its_last():
    scene = Scene(min_peers=2, start_peers=3)
    assert scene.stats.summary == "Waiting for the first peer to join."
    scene.join(*"ab")
    assert scene.stats.summary == "Waiting for peers to join: 2 of start_peers=3."
    scene.join("c")
    assert scene.stats.summary == "Waiting for the first gradient of step 1, with 3 peers."
    steps(scene, 2)
    scene.wait(3)
    assert scene.stats.summary == "No gradient has come for 3.0 s, since step 2, with 3 peers."
    scene.hand_in(*"ab")
    scene.wait(4)
    assert scene.stats.summary == "Step 3, after 4.0 s: waiting for c to hand in."
    scene.leave(*"bc")
    assert scene.stats.summary == "Paused until peers join: 1 of min_peers=2."
    scene.leave("a")
    assert scene.stats.summary == "No peer is connected; the last step was 2."


def test_after_a_restart_the_summary_says_that_peers_are_awaited():
    scene = Scene(*"ab")
    steps(scene, 2)
    scene.restart()
    assert scene.stats.summary == "Waiting for the run's peers to find the coordinator again."


def test_a_run_whose_steps_are_all_skipped_is_not_said_to_train():
    scene = Scene("a")
    for _ in range(2):
        scene.hand_in("a", gradient=[float("nan")])
    assert scene.stats.summary == "Steps are skipped: step 2, with 1 peer, had no usable gradient."
    scene.hand_in("a")
    assert scene.stats.summary.startswith("Training at step 4")
