"""Whose state is the group's, and how it reaches founders, joiners and peers that drift."""

import numpy as np
import pytest

from gradnet.protocol import messages as m
from gradnet.protocol.fields import Contact, Position, Sketch
from gradnet.protocol.peer.state import PeerState
from gradnet.tensors.layout import NOTHING
from tests.protocol.scene import LARGE, Scene


def sketch(value):
    """Of a state of norm 1 whose projections are all `value`."""
    return Sketch(hash(value), 0, np.array([1.0, value, value, value]).tobytes())


def founded(*names, **settings):
    scene = Scene(**settings)
    scene.join(*names, stateful=True)
    scene.hand_in(*names, sketch=sketch(0.0))
    return scene


def donate(scene, donor):
    position = scene.history.position
    scene.say(donor, m.Snapshot(scene.last(donor, m.SnapshotRequest).transfer, position, 8, 0))


def downloading(**settings):
    """After step 2, "j" has a snapshot of step 1 on its way from "a"."""
    scene = founded("a", "b", **settings)
    scene.join("j", stateful=True)
    scene.say("j", m.NeedState())
    scene.hand_in("a")
    donate(scene, "a")
    scene.hand_in("b")
    return scene


def second_founder_differs():
    scene = Scene()
    scene.join("a", "b", stateful=True)
    scene.hand_in("b", sketch=sketch(1e-9))
    scene.hand_in("a", sketch=sketch(0.0))
    scene.say("b", m.NeedState())
    donate(scene, "a")
    return scene


def test_founders_that_are_equal_transfer_nothing():
    scene = founded("a", "b")
    assert (scene.results("b"), scene.got("b", m.Resync)) == (["ab"], [])


def test_the_first_step_waits_for_a_founder_that_takes_the_first_peers_state():
    scene = second_founder_differs()
    assert (scene.got("b", m.Resync), scene.stats.waiting.peers) == ([m.Resync()], ["b"])
    scene.say("b", m.Following(0, 0))
    scene.hand_in("b", sketch=sketch(0.0))
    assert (scene.results("a"), scene.stats.state_transfers) == (["ab"], 1)


def test_a_founder_hears_at_once_that_the_state_which_it_is_taking_is_no_longer_the_runs():
    scene = second_founder_differs()
    scene.join("c", stateful=True)
    scene.crash("a")
    scene.hand_in("c", sketch=sketch(2.0))
    assert len(scene.got("b", m.Resync)) == 2


def test_a_founder_that_handed_in_no_sketch_gives_its_state_if_nobody_else_can():
    scene = Scene(min_peers=3)
    scene.join("a", "b", stateful=True, position=Position(3, "three"))
    scene.join("j", stateful=True)
    scene.say("j", m.NeedState())
    scene.hand_in("a", "b", weight=0.0, layout=NOTHING, data=b"")
    assert scene.got("a", m.SnapshotRequest)
    assert scene.stats.needing_state == ["b", "j"]  # Nothing shows that "b" is like "a".


def test_steps_go_on_while_a_joiner_downloads_and_await_it_once_it_has_caught_up():
    scene = downloading()
    scene.steps(20, "a", "b")
    scene.say("j", m.Following(22, 22))
    scene.say("j", m.CaughtUp(22))
    scene.hand_in("a", "b", "j")
    assert scene.results("j") == ["ab"] * 21 + ["abj"]


def test_a_transfer_whose_donor_dies_begins_again_from_another():
    scene = downloading()
    scene.crash("a")
    scene.say("j", m.TransferBroke(scene.last("j", m.Snapshot).transfer, "cut"))
    scene.hand_in("b")
    assert scene.got("b", m.SnapshotRequest)


@pytest.mark.parametrize("outcome", ["loads", "breaks", "stalls"])
def test_a_newcomer_starts_no_run_while_the_last_copy_of_the_state_is_on_its_way(outcome):
    scene = downloading(timeout=3)
    scene.leave("a", "b")
    scene.join("new", stateful=True)
    assert "waiting for j" in scene.last("new", m.JoinPending).reason
    if outcome == "loads":
        scene.say("j", m.Following(2, 1))
    elif outcome == "breaks":
        scene.say("j", m.TransferBroke(scene.last("j", m.Snapshot).transfer, "cut"))
        scene.act()
    else:
        scene.wait(3.2)
    assert scene.last("new", m.Welcome).run_id == ("run-1" if outcome == "loads" else "run-2")


def test_a_joiner_that_would_lose_a_result_holds_steps_for_catch_up_timeout_at_most():
    scene = downloading(retain_steps=2, catch_up_timeout=3)
    scene.steps(2, "a", "b")
    scene.wait(2.8)
    assert (scene.stats.step, scene.stats.waiting.peers) == (3, ["j"])
    scene.wait(0.4)
    assert scene.stats.step == 4
    assert "catch_up_timeout" in scene.dismissal("j").reason


def test_a_joiner_is_told_when_nobody_is_left_who_holds_the_state():
    scene = founded("a")
    scene.join("j", stateful=True)
    scene.say("j", m.NeedState())
    scene.leave("a")
    assert scene.dismissal("j").code == "out_of_step"


def test_a_checkpoint_that_is_ahead_of_a_running_group_is_refused():
    scene = founded("a")
    scene.join("j", stateful=True, position=Position(9, "nine"))
    assert "ahead of the run" in scene.dismissal("j").reason


@pytest.mark.parametrize(
    ("values", "tolerance", "result"),
    [
        ([0.5, 0.0, 0.0], 1e-4, "bc"),
        ([0.5, 0.0], 1e-4, "a"),
        ([1e-5, 0.0, 0.0], 1e-4, "abc"),
        ([1e-5, 0.0, 0.0], 1e-6, "bc"),
    ],
)
def test_a_minority_beyond_the_tolerance_is_repaired_and_a_tie_goes_to_the_oldest(
    values, tolerance, result
):
    names = "abc"[: len(values)]
    scene = founded(*names, drift_tolerance=tolerance)
    for name, value in reversed(list(zip(names, values, strict=True))):
        scene.hand_in(name, sketch=sketch(value))
    repaired = [name for name in names if name not in result]
    assert scene.results("a")[-1] == result
    assert [name for name in names if scene.got(name, m.Resync)] == repaired
    assert (scene.stats.repairs, scene.stats.needing_state) == (len(repaired), repaired)


@pytest.mark.parametrize(("drift_steps", "sketched"), [(3, [1, 3, 6]), (None, [1])])
def test_a_peer_sends_a_sketch_at_the_start_and_every_drift_steps(drift_steps, sketched):
    scene = founded("a", drift_steps=drift_steps)
    scene.steps(5, "a")
    member, wanted = PeerState(scene.hellos["a"], scene.last("a", m.Welcome)), []
    for commit in scene.got("a", m.Commit):
        wanted += [commit.step] if member.wants_sketch() else []
        member.receive(commit)
        member.take()
    assert wanted == sketched


def test_a_contribution_that_comes_while_links_are_probed_is_compared_too():
    scene = Scene(drift_steps=1)
    scene.join(*"abc", stateful=True)
    scene.hand_in(*"abc", layout=LARGE, data=None, sketch=sketch(1.0))
    scene.finish()
    scene.join("r", dedicated_reducer=True, contact=Contact(("0.0.0.0", 1)))
    scene.say("c", m.Away())
    scene.hand_in("a", "b", layout=LARGE, data=None, sketch=sketch(1.0))
    assert scene.got("a", m.Probe)
    scene.hand_in("c", layout=LARGE, data=None, sketch=sketch(9.0))
    assert scene.last("c", m.Resync).drifted


def test_a_peer_is_repaired_once_in_a_step_whatever_its_donor_gives_it():
    scene = Scene(drift_steps=1, min_peers=3)
    scene.join(*"abc", stateful=True)
    scene.hand_in(*"abc", sketch=sketch(1.0))
    scene.hand_in(*"ab", sketch=sketch(1.0))
    scene.hand_in("c", sketch=sketch(9.0))
    scene.say("c", m.NeedState())
    donate(scene, "a")
    scene.say("c", m.Following(1, 1))
    scene.say("c", m.CaughtUp(1))
    scene.hand_in("c", sketch=sketch(9.0))
    assert (scene.stats.repairs, scene.results("a")) == (1, ["abc", "abc"])
