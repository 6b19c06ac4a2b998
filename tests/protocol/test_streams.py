"""Which places of a stream each peer is lent."""

from gradnet.protocol import messages as m
from gradnet.protocol.fields import SHARD_PLACES, Stream
from tests.protocol.scene import Scene


def borrow(scene, name, shards):
    """The shard, and the first record."""
    scene.say(name, m.LeaseRequest(Stream(shards, 0, ""), 2))
    return [divmod(start, SHARD_PLACES) for start, _ in scene.last(name, m.LeaseGrant).leases]


def end(scene, name, shard, length):
    rest = shard * SHARD_PLACES + length, (shard + 1) * SHARD_PLACES
    scene.say(name, m.Release((rest,), spent=True))


def test_a_peer_stays_in_its_shard_and_then_takes_an_untouched_one():
    scene = Scene("a", "b")
    assert [borrow(scene, name, 4) for name in "abba"] == [[(0, 0)], [(1, 0)], [(1, 2)], [(0, 2)]]
    end(scene, "a", 0, 3)
    assert borrow(scene, "a", 4) == [(2, 0)]


def test_with_too_few_shards_peers_spread_evenly_over_them():
    scene = Scene(*"abcd")
    assert [borrow(scene, name, 2) for name in "abcd"] == [[(0, 0)], [(1, 0)], [(0, 2)], [(1, 2)]]


def test_the_shard_of_a_peer_that_left_is_finished_before_a_new_one_is_begun():
    scene = Scene("a", "b")
    assert borrow(scene, "a", 3) == [(0, 0)]
    scene.say("a", m.Leave())
    assert borrow(scene, "b", 3) == [(0, 0)]


def test_the_epoch_ends_with_the_step_on_its_last_records():
    scene = Scene("a")
    borrow(scene, "a", 1)
    end(scene, "a", 0, 1)
    assert (borrow(scene, "a", 1), scene.stats.epoch) == ([], 0)
    scene.hand_in("a", leases=((0, 1),))
    assert scene.stats.epoch == 1
