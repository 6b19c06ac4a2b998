"""One member is the leader, and only a commit appoints its successor."""

import pytest

from gradnet.protocol import messages as m
from gradnet.protocol.fields import Position
from tests.protocol.scene import Scene
from tests.protocol.test_state import founded


def leaders(scene, names=None):
    """Those of `names`, by default the members, that were last told that they lead."""

    def leads(name):
        news = [message.is_leader for message in scene.got(name, m.Leader)]
        return news[-1] if news else scene.last(name, m.Welcome).leader

    return "".join(filter(leads, sorted(names or scene.members)))


def test_the_first_peer_leads_whoever_joins():
    scene = Scene("z", "a")
    assert leaders(scene) == "z"
    scene.steps(2, "a", "z")
    scene.join("b", from_step="latest")
    scene.steps(2, "a", "b", "z")
    assert leaders(scene) == "z"


@pytest.mark.parametrize("way", [Scene.leave, Scene.crash])
def test_a_successor_takes_over_with_the_next_step_and_no_sooner(way):
    scene = founded("a", "b", "c")
    way(scene, "a")
    scene.join("a", stateful=True)
    scene.wait(1)
    assert leaders(scene) == ""
    scene.hand_in("c", "b")
    assert leaders(scene) == "b"


@pytest.mark.parametrize(("way", "successor"), [(Scene.leave, ""), (Scene.crash, "b")])
def test_a_skipped_step_replaces_a_lost_leader_but_not_one_that_has_finished(way, successor):
    scene = founded("a", "b")
    way(scene, "a")
    scene.hand_in("b", weight=0.0)
    assert leaders(scene) == successor


def test_a_leader_whose_loop_hangs_is_replaced_in_the_step_that_leaves_it_out():
    scene = Scene("a", "b", timeout=1)
    scene.hand_in("b")
    scene.wait(1.3)
    assert (scene.results("b"), leaders(scene)) == (["b"], "b")
    scene.steps(2, "a", "b")
    assert leaders(scene) == "b"


def test_a_leader_that_is_away_stays_for_catch_up_timeout():
    scene = Scene("a", "b", timeout=1, catch_up_timeout=5)
    scene.say("a", m.Away())
    for expected in "aab":
        scene.hand_in("b")
        assert leaders(scene) == expected
        scene.wait(3)


@pytest.mark.parametrize("journal", [True, False])
@pytest.mark.parametrize("steps", [0, 2])
def test_the_leader_survives_a_restart_though_it_returns_last(journal, steps):
    scene = Scene("z", "a")
    scene.steps(steps, "a", "z")
    last = scene.last("a") if steps else None
    scene.restart(journal)
    scene.redial("a", holding=last)
    assert leaders(scene) == ""
    scene.redial("z", holding=last, leader=True)
    scene.hand_in("a", "z")
    assert leaders(scene) == "z"


def test_a_leader_that_never_heard_of_its_successor_does_not_displace_it():
    scene = Scene("a", "b")
    scene.hand_in("a", "b")
    scene.crash("a")
    scene.hand_in("b")
    old, new = scene.got("b", m.Commit)
    scene.restart()
    scene.redial("a", holding=old, leader=True)
    scene.redial("b", holding=new, leader=True)
    scene.redial("a", holding=old, leader=True)
    assert leaders(scene) == "b"


def test_a_lost_leader_that_returns_after_its_successor_has_finished_does_not_save_again():
    scene = Scene(*"abc")
    scene.hand_in(*"abc")
    scene.crash("a")
    scene.hand_in("b", "c")
    scene.leave("b")
    scene.redial("a", holding=scene.last("a"), leader=True)
    assert leaders(scene) == ""


def test_the_leader_stays_while_all_load_a_checkpoint_in_any_order():
    scene = Scene()
    scene.join("a", "b", stateful=True)
    checkpoint = {"stateful": True, "position": Position(5, "five")}
    scene.join("b", succeeds=scene.hellos["b"].instance, **checkpoint)
    assert leaders(scene, "b") == ""
    scene.join("a", succeeds=scene.hellos["a"].instance, **checkpoint)
    assert leaders(scene) == "a"
