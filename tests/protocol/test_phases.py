"""A step sums one phase, which the most senior contribution decides."""

import math
from logging import WARNING

import pytest

from gradnet.protocol import messages as m
from gradnet.protocol.actions import Log
from gradnet.protocol.fields import DataSet
from gradnet.protocol.peer.state import PeerState
from gradnet.tensors.layout import NOTHING
from tests.protocol.scene import LARGE, Scene

EMPTY = {"weight": 0.0, "layout": NOTHING, "data": b""}
D, G = {"phase": "d"}, {"phase": "g", "gradient": (1.0, 2.0)}


def joined_by_a(**settings):
    """The peer "z" has made a step of each phase, and then "a" has joined."""
    scene = Scene("z", **settings)
    scene.hand_in("z", **D)
    scene.hand_in("z", **G)
    scene.wait(0.1)
    scene.join("a", from_step="latest")
    return scene


def outcome(scene):
    commit = scene.history.commit(scene.history.latest)
    return commit.phase, "".join(commit.contributors)


def test_a_joiner_in_another_phase_is_left_out_quietly_and_stays_awaited():
    scene = joined_by_a()
    scene.hand_in("a", **G)
    scene.hand_in("z", **D)
    assert (outcome(scene), scene.results("a")) == (("d", "z"), ["z"])
    assert (scene.stats.failed_steps, scene.peers["a"].failures) == (0, 0)
    assert not [line for line in scene.log if line.level >= WARNING]
    scene.hand_in("z", **G)
    scene.hand_in("a", **G)
    assert outcome(scene) == ("g", "az")


@pytest.mark.parametrize("journal", [None, True, False], ids=["running", "journal", "rebuilt"])
def test_the_oldest_member_does_not_decide_once_it_has_missed_a_step(journal):
    scene = joined_by_a()
    scene.say("z", m.Away())
    scene.hand_in("a", **D)
    if journal is not None:
        last = scene.last("a")
        scene.restart(journal)
        scene.redial("z", "a", holding=last, from_step=None)
    scene.hand_in("z", **D)
    scene.hand_in("a", **G)
    assert outcome(scene) == ("g", "a")


def test_empty_contributions_decide_only_if_all_are_empty_and_cost_no_seniority():
    scene = joined_by_a()
    scene.hand_in("a", phase="g", **EMPTY)
    scene.hand_in("z", phase="d", **EMPTY)
    assert outcome(scene) == ("d", "")
    scene.hand_in("z", phase="d", **EMPTY)
    scene.hand_in("a", **G)
    assert outcome(scene) == ("g", "a")
    scene.hand_in("a", **G)
    scene.hand_in("z", **D)
    assert outcome(scene) == ("d", "z")


def test_a_non_finite_gradient_still_decides_the_phase():
    scene = joined_by_a()
    scene.hand_in("a", **G)
    scene.hand_in("z", phase="d", gradient=(math.nan,))
    assert outcome(scene) == ("d", "")


def test_the_other_phase_is_summed_if_the_senior_dies_in_mid_upload():
    scene = joined_by_a()
    scene.hand_in("a", **G)
    scene.hand_in("z", phase="large", layout=LARGE, data=None)
    scene.crash("z")
    assert (outcome(scene), scene.statuses(3)["a"]) == (("g", "a"), "aggregated")


def test_within_a_phase_layouts_must_still_agree():
    scene = joined_by_a()
    scene.restart()
    scene.join("z", "a", from_step=3)
    scene.hand_in("a", phase="d", gradient=G["gradient"])
    assert scene.last("a", m.Refused).code == "layout"


def test_only_the_peers_of_a_new_phase_vote_on_its_layout():
    scene = Scene(*"abcde")
    scene.hand_in("a", phase="g")
    scene.hand_in("b", "c", **G)
    scene.hand_in("d", "e", **D)
    assert [name for name in "abcde" if scene.got(name, m.Refused)] == ["a"]
    assert outcome(scene) == ("g", "bc")


def test_the_leases_of_another_phase_go_back():
    scene = joined_by_a()
    scene.say("a", m.LeaseRequest(DataSet(8, 0), 4))
    scene.hand_in("a", leases=scene.last("a", m.LeaseGrant).leases, **G)
    scene.hand_in("z", **D)
    scene.say("z", m.LeaseRequest(DataSet(8, 0), 8))
    assert scene.last("z", m.LeaseGrant).leases == ((0, 8),)


def test_the_note_is_the_most_senior_contributors():
    scene = joined_by_a()
    scene.hand_in("a", note=b"joiner", **D)
    scene.hand_in("z", note=b"senior", **D)
    assert scene.last("a").note == b"senior"


def test_a_peer_takes_results_of_another_phase_without_an_error_or_a_warning():
    scene = Scene("z")
    scene.wait(0.1)
    scene.join("a")
    peer = PeerState(scene.hellos["a"], scene.last("a", m.Welcome))
    for _ in range(4):
        peer.contribute(1.0, LARGE, None, {}, phase="g")
        scene.say("a", peer.contribution)
        scene.hand_in("z", **D)
        peer.receive(scene.last("a"))
        delivery, included = peer.take(LARGE, "g")
        assert (delivery.commit.phase, included) == ("d", False)
    assert not [action for action in peer.actions() if isinstance(action, Log)]


def test_under_a_robust_rule_the_most_senior_peer_is_outvoted():
    scene = joined_by_a(aggregation="median")
    scene.join("b", from_step="latest")
    scene.hand_in("a", "b", **G)
    scene.hand_in("z", **D)
    assert scene.history.commit(3).contributors == ("a", "b")
