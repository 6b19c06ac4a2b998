"""When a peer that accumulates waits for the coordinator's word."""

import pytest

from gradnet.protocol.messages import GroupWeight
from gradnet.protocol.peer.target_weight import PeerTargetWeight


@pytest.fixture
def pace():
    pace = PeerTargetWeight(lambda message: None)
    pace.target = 100
    return pace


def test_a_report_far_from_the_target_waits_for_nothing(pace):
    pace.report(1, 10)
    assert pace.verdict() is False


def test_a_slow_peer_waits_when_its_share_of_the_last_step_suggests_the_target(pace):
    pace.report(1, 10)
    pace.tallied(GroupWeight(1, 95, 1, True))
    pace.report(2, 10)
    assert pace.verdict() is None
    pace.tallied(GroupWeight(2, 90, 2, True))
    assert pace.verdict() is True


@pytest.mark.parametrize("hand_in", [False, True])
def test_news_that_follows_an_answer_does_not_hide_it(pace, hand_in):
    pace.report(1, 60)
    pace.tallied(GroupWeight(1, 30, 1, hand_in))
    pace.tallied(GroupWeight(1, 50))
    assert pace.verdict() is hand_in
