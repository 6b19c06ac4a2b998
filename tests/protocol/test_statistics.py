"""The run's figures and the steps' records."""

import pytest

from tests.protocol.scene import Scene


def counts(scene):
    """Completed, pending, failed and committed steps."""
    stats = scene.stats
    assert stats.total_steps == stats.completed_steps + stats.pending_steps + stats.failed_steps
    return stats.completed_steps, stats.pending_steps, stats.failed_steps, stats.committed_steps


def test_a_step_is_pending_until_it_completes_or_a_peer_fails():
    scene = Scene(*"abc")
    assert counts(scene) == (0, 0, 0, 0)
    scene.hand_in("a")
    assert counts(scene) == (0, 1, 0, 0)
    scene.hand_in("b", "c")
    assert counts(scene) == (1, 0, 0, 1)
    scene.hand_in("a")
    scene.crash("c")
    assert counts(scene) == (1, 0, 1, 1)
    scene.hand_in("b")
    assert counts(scene) == (1, 0, 1, 2)


def test_a_peer_that_leaves_in_good_order_is_no_failure_and_nobody_waits_for_it():
    scene = Scene("a", "b")
    scene.hand_in("a")
    scene.leave("b")
    assert counts(scene) == (1, 0, 0, 1)
    assert scene.stats.lost_peers == 0


def test_gradient_bytes_are_those_held_right_now():
    scene = Scene(*"abc")
    scene.hand_in("a", "b", gradient=[1, 2, 3])
    assert scene.stats.total_gradient_bytes == 24
    scene.crash("b")
    assert scene.stats.total_gradient_bytes == 12
    scene.hand_in("c", gradient=[1, 2, 3])
    assert (scene.stats.total_gradient_bytes, scene.stats.bytes_received) == (0, 36)


def test_participating_peers_are_the_distinct_names_over_all_steps():
    scene = Scene("a")
    for name in "bcb":
        scene.join(name, from_step="latest")
        scene.hand_in("a", name)
        scene.leave(name)
    assert (scene.stats.participating_peers, scene.stats.members) == (3, 1)


def test_a_record_follows_each_peer_through_the_step():
    scene = Scene("a", "b")
    scene.hand_in_large("a")
    assert scene.statuses(1) == {"a": "sending", "b": "pending"}
    scene.hand_in_large("b")
    scene.upload("a")
    assert scene.statuses(1) == {"a": "received", "b": "sending"}
    scene.crash("b")
    scene.finish()
    assert scene.statuses(1) == {"a": "aggregated", "b": "failed"}
    assert scene.record(1).peers["b"].reason == "its connection closed"


def test_a_record_has_weights_timings_norms_before_clipping_and_the_digest():
    scene = Scene("a", "b", gradient_clipping=1)
    scene.hand_in("a", gradient=[3, 4], weight=2.0)
    scene.wait(1.5)
    scene.hand_in("b", gradient=[3, 4], weight=6.0)
    record = scene.record(1)
    assert (record.weight, record.peers["b"].weight) == (8, 6)
    assert record.seconds == record.peers["b"].handed_in_after == pytest.approx(1.5)
    assert (record.grad_norm, record.layer_norms) == (5, {"w": 5})
    assert record.digest == scene.stats.digest


def test_only_recent_records_are_kept_while_counters_cover_the_run():
    scene = Scene("a", "b", retain_steps=3)
    scene.steps(10, "a", "b")
    scene.hand_in("a")
    records = scene.monitor.recent(100, scene.now)
    assert [record.step for record in records] == [8, 9, 10, 11]
    assert scene.record(7) is scene.record(12) is None
    assert counts(scene) == (10, 1, 0, 10)


def test_notes_count_towards_retain_bytes():
    scene = Scene("a", retain_bytes="4KiB")
    for _ in range(10):
        scene.hand_in("a", note=bytes(1020))
    assert (scene.stats.retained_from, scene.stats.retained_bytes) == (7, 4096)
