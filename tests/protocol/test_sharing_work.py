"""Who computes what: leases, `target_weight` and `away()`."""

import math

from gradnet.protocol import messages as m
from gradnet.protocol.fields import DataSet
from gradnet.tensors.layout import NOTHING
from tests.protocol.scene import Scene

DATA = DataSet(5, 0)


def borrow(scene, name, data_set=DATA):
    scene.say(name, m.LeaseRequest(data_set, 2))
    return scene.last(name, m.LeaseGrant).leases


def report(scene, name, weight):
    """Whether the answer is to hand in."""
    scene.say(name, m.Accumulated(scene.stats.step + 1, weight, 1))
    return scene.last(name, m.GroupWeight).hand_in


def test_an_epoch_ends_with_its_last_sample_and_a_peer_without_a_lease_does_not_stall_it():
    scene = Scene(*"abcd")
    leases = {name: borrow(scene, name) for name in "abcd"}
    assert list(leases.values()) == [((0, 2),), ((2, 4),), ((4, 5),), ()]
    for name in "abc":
        scene.hand_in(name, leases=leases[name])
    scene.hand_in("d", weight=0.0, layout=NOTHING, data=b"")
    assert scene.last("d").data_position.todo == ((5, 10),)
    assert (scene.stats.epoch, scene.stats.failed_steps) == (1, 0)


def test_the_next_lease_comes_ahead_of_the_commit():
    scene = Scene("a")
    scene.hand_in("a", leases=borrow(scene, "a"), lease_size=2)
    assert scene.sent[scene.channels["a"]][-2] == m.LeaseGrant(((2, 4),), ahead=True)


def test_the_lease_of_a_peer_that_was_left_out_goes_to_another_and_counts_once():
    scene = Scene("a", "b", timeout=1)
    slow = borrow(scene, "a")
    scene.hand_in("b", leases=borrow(scene, "b"))
    scene.wait(1.3)
    assert borrow(scene, "b") == slow
    scene.hand_in("a", "b", leases=slow)
    assert scene.results("b") == ["b", "b"]


def test_a_batch_that_is_non_finite_three_times_is_dropped_and_reported():
    scene = Scene("a")
    scene.say("a", m.Release(borrow(scene, "a"), failed=True))
    for _ in range(2):
        assert (scene.stats.dropped_samples, borrow(scene, "a")) == (0, ((0, 2),))
        scene.hand_in("a", gradient=[math.nan], leases=((0, 2),))
    assert (scene.stats.dropped_samples, borrow(scene, "a")) == (2, ((2, 4),))
    assert scene.logged("drops 2 samples")


def test_another_data_set_is_refused_with_both_sizes():
    scene = Scene("a", "b")
    borrow(scene, "a")
    borrow(scene, "b", DataSet(6, 0))
    assert "6 samples and seed 0, but the run's has 5" in scene.last("b", m.LeaseGrant).refusal


def test_a_peer_keeps_its_unspent_leases_over_a_restart_and_none_is_lent_until_all_are_back():
    scene = Scene("a", "b", timeout=1)
    scene.hand_in("a", leases=borrow(scene, "a"))
    scene.hand_in("b")
    commit = scene.last("a")
    scene.restart()
    scene.redial("a", holding=commit)
    scene.say("a", m.LeaseRequest(DATA, 2))
    assert scene.got("a", m.LeaseGrant) == []

    scene.redial("b", holding=commit, data_set=DATA, leases=((0, 4),))
    assert scene.last("b", m.Welcome).leases == ((2, 4),)
    assert scene.last("a", m.LeaseGrant).leases == ((4, 5),)


def test_waiting_for_a_lease_or_for_profiles_before_the_start_is_not_silent():
    for_lease, for_profiles = Scene("a", start_peers=2), Scene(start_peers=2)
    for_lease.say("a", m.LeaseRequest(DATA, 2))
    for_profiles.join("a", profile=b"mine")
    for scene in (for_lease, for_profiles):
        scene.wait(2.2)
        assert "1 of start_peers=2" in scene.stats.waiting.reason
        assert "1 of start_peers=2" in scene.last("a", m.Notice).text


def test_peers_accumulate_until_the_group_has_target_weight():
    scene = Scene("a", "b", target_weight=10)
    assert [report(scene, "a", 4.0), report(scene, "b", 5.0)] == [False, False]
    assert scene.stats.accumulated_weight == 9
    assert [report(scene, "a", 8.0), report(scene, "b", 6.0)] == [True, True]


def test_the_weight_of_a_lost_peer_no_longer_counts_towards_the_target():
    scene = Scene("a", "b", target_weight=10)
    report(scene, "b", 9.0)
    scene.crash("b")
    assert not report(scene, "a", 4.0)


def test_steps_go_on_without_a_peer_that_is_away_and_await_it_once_it_has_caught_up():
    scene = Scene("a", "b")
    lease = borrow(scene, "b")
    scene.hand_in("a")
    scene.say("b", m.Away())
    assert borrow(scene, "a") == lease
    scene.say("b", m.CaughtUp(1))
    scene.hand_in("a", "b")
    assert (scene.results("a"), scene.stats.failed_steps) == (["a", "ab"], 0)
