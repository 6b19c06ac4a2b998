"""A member whose loop stands still, and a coordinator that does."""

import logging

import pytest

from gradnet.protocol import messages as m
from gradnet.protocol.fields import Sketch
from tests.protocol.scene import Scene
from tests.protocol.test_jobs import checkpoint

SKETCH = Sketch(0, 0, b"")


def hung_at_step_2(**settings):
    """`h` hangs, and `a` goes on to step 9 and crashes. Returns `a`'s checkpoints by step too."""
    scene = Scene(**{"timeout": 2, "heartbeat_timeout": 1, "catch_up_timeout": 10} | settings)
    scene.join("a", "h", stateful=True)
    scene.hand_in("a", "h", sketch=SKETCH)
    scene.hand_in("a", "h")
    scene.say("h", m.Heartbeat(delivered_step=2))
    scene.hand_in("a")
    scene.wait(2.2)
    scene.steps(6, "a")
    return scene, {step: checkpoint(scene, "a", step) for step in range(1, 10)}


def ask_for_state(scene, name, **fields):
    scene.join(name, **{"stateful": True} | fields)
    scene.say(name, m.NeedState())


def test_a_hung_peer_is_named_and_not_counted_until_it_moves():
    scene, _ = hung_at_step_2()
    scene.wait(0.2)
    assert "with 1 peer," in scene.stats.summary
    assert "the loop of h seems hung" in scene.stats.summary
    assert "Restart h" in scene.stats.advice
    assert [peer.name for peer in scene.monitor.peers() if peer.hung] == ["h"]

    scene.crash("a")
    assert scene.stats.summary.startswith("No peer is training")
    scene.say("h", m.Heartbeat(delivered_step=3))
    assert "hung" not in scene.stats.summary


@pytest.mark.parametrize(("retain_steps", "run_id"), [(1000, "run-1"), (2, "run-2")])
def test_the_furthest_checkpoint_takes_over_from_a_hung_peer(retain_steps, run_id):
    scene, saved = hung_at_step_2(retain_steps=retain_steps)
    scene.crash("a")
    ask_for_state(scene, "fresh")
    ask_for_state(scene, "early", **saved[3])
    ask_for_state(scene, "a", **saved[5])
    scene.wait(1.2)
    assert {scene.dismissal(name).code for name in ("fresh", "early", "a")} == {"start_over"}
    assert not scene.got("h", m.Resync)

    scene.join("fresh", stateful=True)
    assert scene.got("fresh", m.JoinPending)
    scene.join("a", **saved[5])
    welcome = scene.last("a", m.Welcome)
    assert (welcome.run_id, welcome.step, welcome.needs_state) == (run_id, 5, False)
    assert scene.last("fresh", m.Welcome).needs_state


def test_a_contribution_that_a_hung_peer_has_handed_in_outlasts_a_takeover():
    scene = Scene(timeout=2, heartbeat_timeout=1, min_peers=2)
    scene.join("a", "h", stateful=True)
    scene.hand_in("a", "h", sketch=SKETCH)
    saved = checkpoint(scene, "a")
    scene.crash("a")
    scene.hand_in("h")
    ask_for_state(scene, "a", **saved)
    scene.wait(3.5)
    assert scene.dismissal("a").code == "start_over"

    scene.join("a", **saved)
    scene.hand_in("a")
    assert scene.last("h", m.Commit).position.step == 2


@pytest.mark.parametrize("step", [None, 1], ids=["no checkpoint", "an earlier one"])
def test_a_joiner_that_has_less_than_the_hung_peer_is_told_in_the_end(step):
    scene, saved = hung_at_step_2(retain_steps=2)
    scene.crash("a")
    ask_for_state(scene, "a", **saved.get(step, {}))
    scene.wait(9.5)
    assert "whose loop seems hung" in scene.last("a", m.Notice).text
    scene.wait(0.7)
    assert "the loop of h seems hung" in scene.dismissal("a").reason
    assert not scene.got("h", m.Resync)


def test_a_checkpoint_ahead_of_a_run_that_was_rebuilt_from_a_hung_peer_wins():
    scene, saved = hung_at_step_2()
    held = scene.got("h", m.Commit)[3]
    scene.restart(journal=False)
    scene.redial("h", holding=held)
    scene.join("a", **saved[8])
    assert "whether h still trains" in scene.last("a", m.JoinPending).reason
    scene.wait(3.3)
    assert (scene.last("a", m.Welcome).step, scene.members) == (8, {"a"})


@pytest.mark.parametrize("sign", ["long steps", "reports work"])
def test_a_slow_peer_keeps_its_run(sign):
    scene = Scene(timeout=2, heartbeat_timeout=1)
    scene.join("slow", stateful=True)
    scene.hand_in("slow", sketch=SKETCH)
    scene.wait(5 if sign == "long steps" else 0)
    scene.hand_in("slow")
    ask_for_state(scene, "b", **checkpoint(scene, "slow"))
    for _ in range(6):
        scene.wait(1)
        scene.say("slow", m.Heartbeat(worked=sign == "reports work"))
    scene.hand_in("slow")
    assert scene.got("slow", m.SnapshotRequest)
    assert not scene.logged("hung")


# The coordinator


def blame(scene):
    kinds = ("lost", "left_out", "straggling")
    return [line.text for line in scene.log if line.kind in kinds or "waiting for" in line.text]


@pytest.mark.parametrize("first", ["tick", "close", "hello"])
@pytest.mark.parametrize("timeout", [60, 0.5])
def test_a_coordinator_that_stood_still_blames_nobody(first, timeout):
    scene = Scene("a", "b", timeout=timeout)
    scene.join("reducer", dedicated_reducer=True)
    scene.steps(2, "a", "b")
    commit = scene.last("a")
    scene.hand_in("a")
    scene.wait(0.2)
    scene.now += 100
    if first == "tick":
        scene.wait(0.1)
    if first != "hello":
        for name in ("a", "b", "reducer"):
            scene.crash(name)
    scene.redial("a", "b", holding=commit)
    scene.redial("reducer")
    scene.hand_in("a", "b")
    scene.wait(4)
    stats = scene.stats
    assert (scene.results("a"), stats.lost_peers, stats.failed_steps) == (["ab"], 0, 0)
    assert blame(scene) == []
    assert [line.level for line in scene.logged("stood still for 100 s")] == [logging.WARNING]


def test_a_peer_that_died_while_the_coordinator_stood_still_is_counted_in_the_end():
    scene = Scene("a", "b")
    scene.steps(1, "a", "b")
    scene.now += 100
    scene.crash("b")
    scene.wait(5.2)
    states = {peer.name: peer.state for peer in scene.monitor.peers()}
    assert (scene.stats.lost_peers, states) == (1, {"a": "active", "b": "lost"})


def test_founders_that_dialled_again_and_again_meanwhile_are_not_blamed_in_their_new_run():
    scene = Scene("a", "b")
    scene.hand_in("a")
    scene.now += 100
    for _ in range(2):
        scene.crash("a")
        scene.crash("b")
        scene.redial("a", "b")
    scene.hand_in("a", "b")
    assert scene.stats.run_id != "run-1"
    assert (scene.results("a"), blame(scene)) == (["ab"], [])
