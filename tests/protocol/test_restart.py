"""A run outlives its coordinator: by the journal, or by what the peers know."""

import pytest

from gradnet.protocol import messages as m
from gradnet.protocol.fields import Position, Sketch
from gradnet.protocol.peer.state import PeerState
from tests.protocol.scene import LARGE, Scene

with_and_without_journal = pytest.mark.parametrize("journal", [True, False])


def two_steps(*names, **settings):
    scene = Scene(*names, **settings)
    scene.steps(2, *names)
    return scene, scene.got(names[0], m.Commit)


@with_and_without_journal
def test_steps_wait_for_the_former_members_and_the_counters_go_on(journal):
    scene, (_, second) = two_steps("a", "b")
    scene.restart(journal)
    scene.redial("a", holding=second)
    scene.hand_in("a")
    assert "b to find the coordinator again" in scene.stats.waiting.reason

    scene.redial("b", holding=second)
    scene.hand_in("b")
    assert scene.results("a") == ["ab"]
    assert scene.last("a").previous == second.digest
    assert (scene.stats.run_id, scene.stats.committed_steps) == ("run-1", 3)


def test_nobody_is_told_to_start_peers_while_the_old_ones_are_on_their_way_back():
    scene, (_, second) = two_steps("a", "b", min_peers=2)
    scene.restart(True)
    scene.redial("a", holding=second)
    assert "find the coordinator again" in scene.stats.summary
    assert scene.stats.advice is None


@with_and_without_journal
def test_a_member_that_was_not_in_the_last_step_is_waited_for_but_not_for_ever(journal):
    scene = Scene("a", "b", heartbeat_timeout=2)
    scene.say("b", m.Away())
    scene.hand_in("a")
    commit = scene.last("a")
    scene.restart(journal)
    scene.redial("a", holding=commit)
    scene.hand_in("a")
    scene.wait(1.8)
    assert scene.results("a") == []
    scene.wait(0.3)
    assert scene.results("a") == ["a"]


def test_a_commit_that_only_one_peer_has_reaches_the_other_and_is_not_made_again():
    scene, (first, second) = two_steps("a", "b")
    scene.restart(journal=False)
    scene.redial("b", holding=first)
    scene.hand_in("b")
    scene.redial("a", holding=second)
    assert scene.dismissal("b").code == "retry"

    scene.redial("b", holding=first)
    assert scene.last("b", m.Welcome).commit == second


def test_a_run_rebuilt_from_a_newcomer_has_the_commit_at_which_that_joined():
    scene, (first, second) = two_steps("a")
    scene.join("new", from_step="latest")
    newcomer = PeerState(scene.hellos["new"], scene.last("new", m.Welcome))
    scene.restart(journal=False)
    scene.connect("new")
    scene.say("new", newcomer.hello())
    scene.redial("a", holding=first)
    assert scene.last("a", m.Welcome).commit == second


@pytest.mark.parametrize("stateful", [True, False])
def test_a_peer_on_a_dead_branch_is_repaired_or_told(stateful):
    scene, (first, second) = two_steps("a", "b")
    scene.restart(journal=False)
    scene.redial("a", holding=first, stateful=True)
    scene.wait(5.1)
    scene.hand_in("a")
    scene.redial("b", holding=second, stateful=stateful)
    if stateful:
        assert scene.last("b", m.Welcome).needs_state
    else:
        assert "another result of step 2" in scene.dismissal("b").reason


def test_a_founder_that_missed_the_first_commit_is_given_it():
    scene = Scene()
    scene.join("a", "b", stateful=True)
    scene.hand_in("a", "b")
    commit = scene.last("a")
    scene.restart()
    scene.redial("a", holding=commit)
    scene.redial("b", contributed_to=("run-1",))
    welcome = scene.last("b", m.Welcome)
    assert (welcome.commit, welcome.needs_state) == (commit, False)


def test_a_newcomer_that_finds_the_new_coordinator_first_does_not_cost_the_members_their_run():
    scene, (_, second) = two_steps("a")
    scene.restart(journal=False)
    scene.join("new")
    scene.steps(2, "new")
    scene.redial("a", holding=second)
    assert (scene.stats.run_id, scene.stats.digest) == ("run-1", second.digest)


def test_a_newcomer_waits_while_a_vanished_peer_may_return_which_is_told_if_it_is_late():
    scene, (_, second) = two_steps("a", heartbeat_timeout=2)
    scene.crash("a")
    scene.join("new")
    scene.wait(1.8)
    assert "waiting for a" in scene.last("new", m.JoinPending).reason
    scene.wait(0.3)
    assert scene.last("new", m.Welcome).run_id == "run-2"

    scene.redial("a", holding=second)
    assert "has ended" in scene.dismissal("a").reason


@pytest.mark.parametrize("namesake_leaves", [False, True])
def test_a_replaced_peer_that_dials_again_does_not_evict_its_namesake(namesake_leaves):
    scene = Scene("a", "b")
    first_hello = scene.hellos["a"]
    scene.join("a")
    if namesake_leaves:
        scene.leave("a")
    members, scene.hellos["a"] = scene.members, first_hello
    scene.redial("a")
    assert (scene.dismissal("a").code, scene.members) == ("replaced", members)


def test_a_replaced_peer_does_not_take_its_namesakes_contribution_for_its_own():
    scene = Scene("a")
    replaced = PeerState(scene.hellos["a"], scene.last("a", m.Welcome))
    replaced.contribute(1.0, LARGE, None, {})
    replaced.disconnected("cut")
    scene.join("a")
    scene.hand_in("a")
    commit = scene.last("a")
    scene.restart()
    scene.connect("a")
    scene.say("a", replaced.hello())
    replaced.welcomed(scene.last("a", m.Welcome))
    delivery, included = replaced.take()
    assert (delivery.commit, included) == (commit, False)


def test_a_replaced_founder_was_never_compared_and_so_takes_the_groups_state():
    scene = Scene()
    scene.join("a", "b", stateful=True)
    first_hello = scene.hellos["a"]
    scene.join("a", stateful=True)
    scene.hand_in("a", "b", sketch=Sketch(0, 0, b""))
    commit, scene.hellos["a"] = scene.last("b"), first_hello
    scene.restart()
    scene.redial("b", holding=commit)
    scene.redial("a", contributed_to=("run-1",))
    assert scene.last("a", m.Welcome).needs_state


def test_peers_that_hung_up_on_a_frozen_coordinator_are_waited_for_even_after_a_commit():
    scene, (_, second) = two_steps("a", "b")
    scene.now += 60
    scene.wait(0.1)
    scene.hand_in("a", "b")
    scene.crash("b")
    scene.hand_in("a")
    scene.redial("b", holding=second)
    scene.hand_in("b")
    assert scene.results("a") == ["ab"] * 4


@pytest.mark.parametrize(
    ("downloads", "journaled"), [("ab", None), ("a", b"result"), ("", b"result")]
)
def test_a_large_result_is_journaled_only_if_a_contributor_lacks_it(downloads, journaled):
    scene = Scene("a", "b")
    scene.hand_in_large("a", "b")
    scene.reduce()
    scene.download(*downloads)
    for name in sorted({"a", "b"} - set(downloads)):
        scene.crash(name)
    assert scene.journal.read()[0].deliveries[-1].payload == journaled


@pytest.mark.parametrize(("donor", "journaled"), [(True, None), (False, b"result")])
def test_a_large_result_is_journaled_for_a_peer_that_no_holder_can_give_a_state(donor, journaled):
    scene = Scene()
    scene.join("a", stateful=donor)
    scene.join("b", stateful=True)
    scene.hand_in("a", "b", layout=LARGE, data=None, sketch=Sketch(0, 0, b""))
    scene.fail("b")
    scene.finish()
    assert scene.journal.read()[0].deliveries[-1].payload == journaled


def test_the_furthest_checkpoint_founds_the_run():
    scene = Scene()
    scene.join("a", stateful=True, position=Position(3, "three"))
    scene.join("b", stateful=True, position=Position(7, "seven"))
    assert scene.dismissal("a").code == "retry"
    scene.redial("a")
    assert (scene.stats.step, scene.stats.needing_state) == (7, ["a"])


def test_a_founder_that_vanished_before_the_first_commit_takes_the_state_that_replaced_its_own():
    scene = Scene()
    scene.join("d", stateful=True)
    scene.hand_in("d", layout=LARGE, data=None, sketch=Sketch(1, 0, b""))
    scene.join("g", stateful=True)
    scene.upload("d")
    scene.reduce()
    scene.crash("d")
    assert not scene.got("g", m.Resync)
    scene.redial("d", contributed_to=("run-1",))
    assert scene.last("d", m.Welcome).needs_state
