"""When a peer that accumulates waits for the coordinator's answer."""

import pytest

from gradnet.protocol.messages import GroupWeight
from gradnet.protocol.peer.target_weight import PeerTargetWeight


@pytest.fixture
def peer():
    peer = PeerTargetWeight(lambda message: None)
    peer.welcomed(100)
    return peer


def test_a_report_far_from_the_target_waits_for_nothing(peer):
    peer.report(1, 10)
    assert peer.verdict() is False


def test_a_slow_peer_waits_when_its_share_of_the_last_step_suggests_the_target(peer):
    peer.report(1, 10)
    peer.receive(GroupWeight(1, 95, 1, True))
    peer.report(2, 10)
    assert peer.verdict() is None
    peer.receive(GroupWeight(2, 90, 2, True))
    assert peer.verdict() is True


@pytest.mark.parametrize("hand_in", [False, True])
def test_news_that_follows_an_answer_does_not_hide_it(peer, hand_in):
    peer.report(1, 60)
    peer.receive(GroupWeight(1, 30, 1, hand_in))
    peer.receive(GroupWeight(1, 50))
    assert peer.verdict() is hand_in


def test_a_repeated_answer_does_not_hide_a_later_one(peer):
    peer.report(1, 60)
    peer.report(1, 90)
    peer.receive(GroupWeight(1, 30, 2, True))
    peer.receive(GroupWeight(1, 30, 1, False))
    assert peer.verdict() is True
