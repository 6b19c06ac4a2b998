"""Streamed attempts: the plan, the commit, and the retry when a contributor is lost."""

import pytest

from gradnet.protocol import messages as m
from gradnet.protocol.coordinator.attempts import MAX_BROKEN_UPLOADS
from gradnet.protocol.fields import Share
from tests.protocol.scene import LARGE, Scene, layout_of


@pytest.fixture
def scene():
    """The first attempt at step 1, by a, b and c."""
    scene = Scene(*"abc")
    scene.hand_in_large(*"cab")
    return scene


def test_the_commit_waits_until_every_contributor_holds_the_result(scene):
    assert scene.contributors == ["a", "b", "c"]
    whole = Share(0, 0, 16, min_shard_bytes=scene.order.share.min_shard_bytes)
    assert scene.got("a", m.Plan) == [
        m.Plan(1, 1, LARGE, (whole,), coefficient=1 / 3, retained_from=1)
    ]
    scene.reduce()
    scene.download("a", "b")
    assert scene.results("a") == []

    scene.download("c")
    assert scene.results("a") == ["abc"]
    assert scene.order is None


@pytest.mark.parametrize(("go", "failed_steps"), [(Scene.crash, 1), (Scene.leave, 0)])
def test_when_a_contributor_goes_in_mid_upload_the_others_send_again(scene, go, failed_steps):
    scene.upload("a")
    go(scene, "c")
    assert [plan.attempt for plan in scene.got("a", m.Plan)] == [1, 2]
    assert scene.statuses(1)["a"] == "sending"

    scene.finish()
    assert scene.results("a") == ["ab"]
    assert (scene.stats.retries, scene.stats.failed_steps) == (1, failed_steps)


@pytest.mark.parametrize("go", [Scene.crash, Scene.leave])
def test_a_contributor_that_goes_after_its_upload_costs_no_retry(scene, go):
    scene.upload("c")
    go(scene, "c")
    scene.reduce()
    scene.download("a", "b")
    assert scene.results("a") == ["abc"]
    assert scene.statuses(1) == dict.fromkeys("abc", "aggregated")
    assert scene.stats.retries == 0


def test_a_commit_never_credits_a_peer_with_the_upload_of_its_earlier_namesake(scene):
    scene.reduce()
    scene.download("a")
    scene.join("c")
    scene.say("b", m.Downloaded(1, 1, 7))
    assert scene.results("c") == []  # A commit now could cross its own contribution.

    scene.hand_in("c", layout=LARGE, data=None, weight=5.0)
    scene.finish()
    assert scene.got("c", m.Commit)[0].weight == 7


def test_news_of_a_dropped_attempt_is_ignored(scene):
    dropped = scene.order
    scene.crash("c")
    for reason in ("cut", None):
        scene.report(m.ShareFailed(1, dropped.attempt, dropped.contributors[:1], reason))
    scene.report(m.ShareReduced(1, dropped.attempt, 1, ()))
    scene.reduce()
    scene.download("b")
    scene.say("a", m.Downloaded(1, dropped.attempt, 7))
    assert scene.results("a") == []

    scene.download("a")
    (commit,) = scene.got("a", m.Commit)
    assert (commit.attempt, commit.checksum, commit.contributors) == (2, 7, ("a", "b"))


def test_a_broken_upload_is_tried_again_with_everyone(scene):
    scene.say("b", m.Interrupted(1, 1, "reset"))
    scene.finish()
    assert scene.results("a") == ["abc"]
    assert (scene.stats.retries, scene.stats.failed_steps) == (1, 0)


def test_an_upload_that_keeps_breaking_is_refused_and_the_step_goes_on(scene):
    for _ in range(MAX_BROKEN_UPLOADS):
        scene.fail("b", reason="reset")
    scene.finish()
    assert scene.results("b") == ["ac"]
    assert [refused.code for refused in scene.got("b", m.Refused)] == ["transfer"]


def test_a_broken_download_holds_nobody_up(scene):
    scene.reduce()
    scene.say("b", m.Interrupted(1, 1, "reset"))
    scene.download("a", "c")
    assert scene.results("b") == ["abc"]


def test_a_contribution_that_comes_during_an_attempt_is_not_in_it(scene):
    scene.join("d")
    scene.hand_in_large("d")
    scene.finish()
    assert scene.results("d") == ["abc"]
    assert scene.stats.failed_steps == 0


def test_a_contribution_that_comes_during_an_attempt_is_in_the_retry(scene):
    scene.join("d")
    scene.hand_in_large("d")
    scene.crash("c")
    scene.finish()
    assert scene.results("d") == ["abd"]


def test_a_retry_waits_for_min_peers():
    scene = Scene("a", "b", min_peers=2)
    scene.hand_in_large("a", "b")
    scene.crash("b")
    assert (scene.order, scene.stats.state) == (None, "paused")

    scene.join("c")
    scene.hand_in_large("c")
    scene.finish()
    assert scene.results("a") == ["ac"]


def test_a_non_finite_upload_is_left_out_and_its_sender_gets_the_result(scene):
    scene.fail("b")
    scene.finish()
    assert scene.results("b") == ["ac"]
    assert "NaN" in scene.record(1).peers["b"].reason


def test_without_memory_for_the_result_those_still_present_get_an_error(scene):
    scene.upload("c")
    scene.crash("c")
    scene.fail(reason="it has no memory")
    assert all("no memory" in scene.got(name, m.Refused)[0].reason for name in "ab")

    scene.hand_in("a")
    assert scene.results("b") == ["a"]


def test_small_gradients_are_streamed_when_their_union_is_large():
    scene, size = Scene("a", "b"), m.INLINE_BYTES // 4
    scene.hand_in("a", layout=layout_of(v=(size,), w=None), data=bytes(m.INLINE_BYTES))
    scene.hand_in("b", layout=layout_of(v=None, w=(size,)), data=bytes(m.INLINE_BYTES))
    assert [plan.layout for plan in scene.got("a", m.Plan)] == [layout_of(v=(size,), w=(size,))]


def test_a_gradient_of_no_bytes_needs_no_upload():
    scene = Scene("a")
    scene.hand_in("a", layout=layout_of(w=(0,)), data=None)
    assert scene.results("a") == ["a"]
