"""A peer's state machine: each result once, in order, or a clear error."""

from dataclasses import replace

import pytest

from gradnet import errors
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Fetch, Log, Tell
from gradnet.protocol.fields import Position
from gradnet.protocol.history import Delivery
from gradnet.protocol.peer import results as peer_results
from gradnet.protocol.peer.state import PeerState
from tests.protocol.scene import LARGE, Scene


@pytest.fixture
def commits():
    """Five steps to which only "a" contributed."""
    scene = Scene("a")
    scene.steps(5, "a")
    return scene.got("a", m.Commit)


def welcome(latest=0, **fields):
    return m.Welcome("run", "link", 0, "", latest, 1.0, 5.0, founding=not latest, **fields)


def told(member, kind):
    actions = member.actions()
    return [a.message for a in actions if isinstance(a, Tell) and isinstance(a.message, kind)]


def joined(name, latest=0, **hello):
    return PeerState(m.Hello(name, **hello), welcome(latest))


def drain(member):
    return [delivery.commit.step for delivery, _ in iter(member.take, None)]


def test_a_joiner_hands_out_fetched_results_before_newer_ones_then_asks_to_be_awaited(commits):
    member = joined("b", latest=2)
    assert member.actions() == [Fetch(range(1, 3))]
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
    monkeypatch.setattr(peer_results, "INBOX_BYTES", 0)
    member = joined("b")
    for commit in commits:
        member.receive(commit)
    assert member.actions() == []
    assert drain(member) == [1, 2]
    assert member.actions() == [Fetch(range(3, 6))]


def test_a_provisional_result_that_the_commit_does_not_vouch_for_is_fetched_again(commits):
    member, commit = joined("a"), replace(commits[0], data=None)
    member.contribute(1.0, commit.layout, None, {})
    member.downloaded(m.Plan(1, 1, commit.layout, ()), commit.checksum + 1, b"of a dropped attempt")
    member.receive(commit)
    assert member.take() is None
    assert Fetch(range(1, 2)) in member.actions()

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


def test_a_peer_left_out_for_nan_again_and_again_is_not_told_to_be_quicker(commits):
    member = joined("b")
    for commit in commits:
        member.contribute(1.0, commit.layout, bytes(4), {})
        member.receive(m.Notice("NaN", True, unusable=commit.step))
        member.receive(commit)
        member.take()
    assert {action.text for action in member.actions() if isinstance(action, Log)} == {"NaN"}


def test_a_peer_that_is_behind_gets_a_layout_error_and_keeps_the_result(commits):
    member = joined("b")
    member.receive(commits[0])
    with pytest.raises(errors.LayoutError):
        member.take(LARGE)
    assert drain(member) == [1]


def test_a_contribution_goes_again_on_the_next_link(commits):
    member = joined("a")
    member.contribute(1.0, commits[0].layout, bytes(4), {})
    sent = told(member, m.Contribute)
    member.disconnected("cut")
    member.welcomed(welcome())
    assert told(member, m.Contribute) == sent != []


def test_a_provisional_result_outlives_the_link_and_the_welcome_commits_it(commits):
    member, commit = joined("a"), replace(commits[0], data=None)
    member.contribute(1.0, commit.layout, None, {})
    member.downloaded(m.Plan(1, 1, commit.layout, ()), commit.checksum, b"bytes")
    member.disconnected("cut")
    member.welcomed(welcome(1, commit=commit))
    assert member.take() == (Delivery(commit, b"bytes"), True)
    assert told(member, m.Contribute) == []


def test_a_provisional_result_outlives_an_attempt_of_a_coordinator_that_missed_its_commit(commits):
    member, commit = joined("a"), replace(commits[0], data=None)
    plan = m.Plan(1, 1, commit.layout, ())
    member.contribute(1.0, commit.layout, None, {})
    member.downloaded(plan, commit.checksum, b"committed")
    member.disconnected("the coordinator died")
    member.welcomed(welcome())
    member.receive(plan)
    member.downloaded(plan, commit.checksum + 1, b"made anew")
    member.disconnected("a peer has brought the commit")
    member.welcomed(welcome(1, commit=commit))
    assert member.take() == (Delivery(commit, b"committed"), True)


def test_a_caller_that_waits_for_a_state_which_is_no_longer_needed_is_not_left_hanging():
    member = joined("a", stateful=True)
    member.contribute(1.0, LARGE, None, {})
    member.receive(m.Resync())
    member.disconnected("cut")
    member.welcomed(welcome())
    assert [contribution.empty for contribution in told(member, m.Contribute)] == [True]


def test_latest_is_not_said_twice_as_it_would_skip_results():
    hello = joined("a", from_step="latest").hello()
    assert (hello.from_step, hello.claimed.step) == (None, 0)


def test_a_repeated_refusal_does_not_hit_the_next_contribution():
    member, refusal = joined("a"), m.Refused(1, "transfer", "why", number=1)
    member.contribute(1.0, LARGE, None, {})
    member.receive(refusal)
    with pytest.raises(errors.TransferError):
        member.take()
    member.contribute(1.0, LARGE, None, {})
    member.receive(refusal)
    assert member.take() is None


def test_a_repeated_snapshot_does_not_displace_a_later_one_but_a_new_link_counts_anew():
    member = PeerState(m.Hello("j", stateful=True), welcome(needs_state=True))
    first, second = (m.Snapshot(transfer, Position(), 8, 0) for transfer in (1, 2))
    for snapshot in (first, second, first):
        member.receive(snapshot)
    assert member.sync.snapshot == second

    member.disconnected("cut")
    member.welcomed(welcome(needs_state=True))
    member.receive(first)
    assert member.sync.snapshot == first


def test_a_plan_that_comes_again_does_not_void_the_provisional_result():
    scene = Scene("a")
    scene.hand_in_large("a")
    scene.finish()
    member, plan = joined("a"), scene.last("a", m.Plan)
    member.contribute(1.0, LARGE, None, {})
    member.receive(plan)
    member.downloaded(plan, 7, b"result")
    member.receive(plan)
    member.receive(scene.last("a"))
    assert drain(member) == [1]
