"""A peer's state machine: each result once, in order, or a clear error."""

from dataclasses import replace

import pytest

from gradnet import errors
from gradnet.protocol import member as member_module
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Fetch, Log, Tell
from gradnet.protocol.history import Delivery
from gradnet.protocol.member import Member
from tests.protocol.scene import Scene


@pytest.fixture
def commits():
    """Five steps to which only "a" contributed."""
    scene = Scene("a")
    scene.steps(5, "a")
    return scene.got("a", m.Commit)


def joined(name, latest=0):
    return Member(name, m.Welcome("run", "link", 0, "", latest, 1.0, 5.0))


def drain(member):
    return [delivery.commit.step for delivery, _ in iter(member.take, None)]


def test_a_joiner_hands_out_fetched_results_before_newer_ones_then_asks_to_be_awaited(commits):
    member = joined("b", latest=2)
    assert member.actions() == [Fetch(1, 2)]
    member.receive(commits[2])
    assert drain(member) == []

    for commit in commits[:2]:
        member.fetched(Delivery(commit, commit.data))
    member.receive(commits[2])
    assert drain(member) == [1, 2, 3]
    assert member.actions() == [Tell(m.CaughtUp(3))]
    assert not member.caught_up
    member.receive(m.Awaited())
    assert member.caught_up


def test_results_beyond_the_inbox_are_fetched_once_there_is_room(commits, monkeypatch):
    monkeypatch.setattr(member_module, "INBOX_BYTES", 0)
    member = joined("b")
    for commit in commits:
        member.receive(commit)
    assert member.actions() == []
    assert drain(member) == [1, 2]
    assert member.actions() == [Fetch(3, 5)]


def test_a_provisional_result_that_the_commit_does_not_vouch_for_is_fetched_again(commits):
    member, commit = joined("a"), replace(commits[0], data=None)
    member.contribute(1.0, commit.layout, None, {})
    member.downloaded(m.Plan(1, 1, commit.layout), commit.checksum + 1, b"of a dropped attempt")
    member.receive(commit)
    assert member.take() is None
    assert Fetch(1, 1) in member.actions()

    member.fetched(Delivery(commit, b"true"))
    assert member.take() == (Delivery(commit, b"true"), True)
    assert member.actions() == [Tell(m.CaughtUp(1))]  # The coordinator may have given up on it.


@pytest.mark.parametrize(
    ("damage", "error"),
    [({"previous": "fork"}, errors.OutOfStepError), ({"data": b"123"}, errors.ProtocolError)],
)
def test_a_commit_that_does_not_fit_is_an_error_and_never_a_result(commits, damage, error):
    member = joined("b")
    member.receive(replace(commits[0], **damage))
    with pytest.raises(error):
        member.take()


def test_results_that_came_before_a_dismissal_are_still_handed_out(commits):
    member = joined("b")
    member.receive(commits[0])
    member.receive(m.Dismissed("stopped", "the coordinator was stopped"))
    assert member.take()[0].commit.step == 1
    with pytest.raises(errors.DisconnectedError, match="was stopped"):
        member.take()


def test_a_peer_left_out_again_and_again_is_told_the_cures_once(commits):
    member = joined("b")
    for commit in commits:
        member.contribute(1.0, commit.layout, bytes(4), {})
        member.receive(commit)
        member.take()
    (warning,) = [action for action in member.actions() if isinstance(action, Log)]
    assert all(cure in warning.text for cure in ("missed()", "timeout", "target_weight"))
