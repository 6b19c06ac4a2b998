"""Which contributions count: stale, doubled, out of turn, unusable, or of another layout."""

import math

import numpy as np
import pytest

from gradnet.protocol import messages as m
from tests.protocol.scene import LARGE, Scene, layout_of


def last_values(scene, name):
    return np.frombuffer(scene.got(name, m.Commit)[-1].data, np.float32).tolist()


def test_a_step_closes_with_the_last_contribution_and_all_get_the_same_commit():
    scene = Scene("a", "b")
    scene.hand_in("b", gradient=[2, 4], weight=300.0)
    assert scene.results("b") == []

    scene.hand_in("a", gradient=[0, 0], weight=100.0)
    assert scene.got("a", m.Commit) == scene.got("b", m.Commit)
    assert (scene.results("a"), last_values(scene, "a")) == (["ab"], [1.5, 3])


def test_a_digest_stands_for_every_result_before_it():
    digests = set()
    for first in (1, 2):
        scene = Scene("a")
        scene.hand_in("a", gradient=[first])
        scene.hand_in("a", gradient=[5])
        digests.add(scene.stats.digest)
    assert len(digests) == 2


def test_a_stale_contribution_is_never_summed():
    scene = Scene("a", "b", timeout=1)
    scene.hand_in("a")
    scene.wait(1.2)
    scene.hand_in("b", gradient=[100], step=1, previous="")
    assert scene.stats.total_steps == 1

    scene.hand_in("a", gradient=[2])
    assert (scene.results("b"), last_values(scene, "b")) == (["a", "a"], [2])


def test_a_second_contribution_is_refused_and_the_first_stands():
    scene = Scene("a", "b", aggregation="sum")
    scene.hand_in("a", gradient=[1])
    scene.hand_in("a", gradient=[100])
    scene.hand_in("b", gradient=[2])
    assert "second contribution" in scene.got("a", m.Refused)[0].reason
    assert last_values(scene, "a") == [3]


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"step": 2}, "protocol"),
        ({"previous": "another"}, "out_of_step"),
        ({"data": b"123"}, "protocol"),
        ({"layout": LARGE, "data": bytes(LARGE.nbytes)}, "protocol"),
    ],
)
def test_an_impossible_contribution_dismisses_only_its_sender(fields, code):
    scene = Scene("a", "b")
    scene.hand_in("a")
    scene.hand_in("b", **fields)
    assert scene.dismissal("b").code == code
    assert scene.results("a") == ["a"]


@pytest.mark.parametrize(
    "message", [m.Hello("b"), m.CaughtUp(1), m.CaughtUpAck(), m.Plan(1, 1, LARGE, ())]
)
def test_a_message_out_of_turn_dismisses_only_its_sender(message):
    scene = Scene("a", "b")
    scene.hand_in("a")
    scene.say("b", message)
    assert "out of turn" in scene.dismissal("b").reason

    scene.hand_in("b")  # It was already on its way.
    assert (scene.results("a"), scene.stats.total_steps) == (["a"], 1)


def test_hello_comes_first():
    scene = Scene()
    scene.connect("a")
    scene.hand_in("a")
    assert "Hello comes first" in scene.dismissal("a").reason


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_contribution_is_left_out_and_its_sender_is_still_awaited(bad):
    scene = Scene("a", "b", min_peers=2)
    scene.hand_in("a", gradient=[3])
    scene.hand_in("b", gradient=[bad])
    assert last_values(scene, "b") == [3]

    scene.hand_in("a", "b")
    assert scene.results("b") == ["a", "ab"]


@pytest.mark.parametrize(
    ("settings", "contribution"),
    [
        ({}, {"gradient": [math.nan]}),
        ({}, {"weight": 0.0}),
        ({"aggregation": "sum"}, {"gradient": [3e38]}),
        ({"aggregation": "weighted_mean", "peer_weights": {"a": 0, "b": 0}}, {}),
    ],
)
def test_a_step_with_nothing_usable_commits_as_skipped_and_the_run_goes_on(settings, contribution):
    scene = Scene("a", "b", **settings)
    scene.hand_in("a", "b", **contribution)
    (commit,) = scene.got("a", m.Commit)
    assert (commit.skipped, commit.grad_norm, commit.data) == (True, 0, None)
    assert scene.stats.skipped_steps == 1

    scene.hand_in("a", "b")
    assert scene.stats.committed_steps == 2


def test_a_peer_missing_from_peer_weights_weighs_one_and_is_warned_of():
    scene = Scene("a", "b", aggregation="weighted_mean", peer_weights={"a": 3})
    scene.hand_in("a", gradient=[0])
    scene.hand_in("b", gradient=[4], weight=50.0)
    assert last_values(scene, "a") == [1]
    assert scene.logged("b is not in peer_weights")


def test_scalars_take_the_weighted_mean_over_those_who_report_a_finite_value():
    scene = Scene("a", "b")
    scene.hand_in("a", weight=1.0, scalars={"loss": 2.0, "rate": math.nan})
    scene.hand_in("b", weight=3.0, scalars={"loss": 6.0, "rate": 0.5, "own": 1.0})
    assert scene.got("a", m.Commit)[0].scalars == {"loss": 5, "rate": 0.5, "own": 1}


def test_another_layout_than_the_runs_is_refused_and_the_peer_may_hand_in_again():
    scene = Scene("a", "b")
    scene.hand_in("a", "b")
    scene.hand_in("b", gradient=[1, 2])
    (refused,) = scene.got("b", m.Refused)
    assert refused.code == "layout"
    assert all(word in refused.reason for word in ("'w'", "(2,)", "(1,)"))

    scene.hand_in("b", "a")
    assert scene.results("b") == ["ab", "ab"]


@pytest.mark.parametrize("order", ["xab", "axb", "abx"])
def test_in_the_first_step_the_majoritys_layout_wins_whoever_comes_first(order):
    scene = Scene(*"abx")
    for name in order:
        scene.hand_in(name, gradient=[1, 2] if name == "x" else [1])
    assert scene.results("a") == ["ab"]
    assert [name for name in order if scene.got(name, m.Refused)] == ["x"]


def test_a_tied_vote_waits_for_all_and_then_goes_to_the_earliest():
    scene = Scene(*"abc")
    scene.hand_in("b")
    scene.hand_in("a", gradient=[1, 2])
    scene.wait(10)
    assert not any(scene.got(name, m.Refused) for name in "abc")

    scene.leave("c")
    assert [name for name in "abc" if scene.got(name, m.Refused)] == ["a"]


def test_a_true_majority_settles_the_vote_before_all_have_handed_in():
    scene = Scene(*"abcxz")
    scene.hand_in("x", gradient=[1, 2])
    scene.hand_in("a", "b")
    assert not scene.got("x", m.Refused)
    scene.hand_in("c")
    assert scene.got("x", m.Refused)


def test_a_repeated_message_is_not_taken_for_a_new_contribution():
    scene = Scene("a", "b")
    scene.hand_in("a", "a", "b", number=1)
    assert (scene.results("a"), scene.got("a", m.Refused)) == (["ab"], [])


def test_scalars_near_the_largest_float_have_a_finite_mean():
    scene = Scene("a", "b")
    scene.hand_in("a", "b", weight=100.0, scalars={"loss": 1.5e308})
    assert scene.got("a", m.Commit)[0].scalars == {"loss": pytest.approx(1.5e308)}


def test_an_open_step_is_dropped_when_all_leave_in_good_order():
    scene = Scene("a", "b")
    scene.hand_in("a")
    scene.leave("a", "b")
    assert (scene.stats.total_steps, scene.stats.failed_steps) == (0, 0)


def test_a_long_message_counts_as_life_and_holds_the_clock_while_it_comes():
    scene = Scene("a", "b", timeout=1, heartbeat_timeout=1)
    scene.hand_in("a")
    for _ in range(16):
        scene.state.receiving(scene.channels["b"], 8 * 1024, scene.now)
        scene.wait(0.5, silent="b")
    assert len(scene.got("b", m.Heartbeat)) == 16
    scene.hand_in("b")
    assert scene.results("a") == ["ab"]


def test_the_layout_of_a_peer_lost_before_the_first_commit_binds_nobody():
    scene = Scene("a", "b")
    scene.hand_in("a", gradient=[1, 2])
    scene.crash("a")
    scene.hand_in("b")
    assert scene.results("b") == ["b"]


def test_the_run_remembers_the_shape_of_a_tensor_that_nobody_sent_lately():
    scene = Scene("a")
    scene.hand_in("a")
    scene.hand_in("a", layout=layout_of(w=None), data=b"")
    scene.hand_in("a", gradient=[1, 2])
    assert scene.got("a", m.Commit)[-1].layout == layout_of(w=None)
    assert [refused.step for refused in scene.got("a", m.Refused)] == [3]


def hand_in_only(scene, name, tensor):
    """Hand in 40 bytes for one of three tensors, and `None` for the others."""
    layout = layout_of(**{"u": None, "v": None, "w": None, tensor: (10,)})
    scene.hand_in(name, layout=layout, data=bytes(40))


@pytest.mark.parametrize("steps_before", [0, 1])
def test_gradients_that_fit_max_gradient_bytes_only_apart_are_not_summed(steps_before):
    scene = Scene("a", "b", "c", max_gradient_bytes=100)
    for name in "abc" * steps_before:
        hand_in_only(scene, name, "u")
    for name, tensor in zip("abc", "uvw", strict=True):
        hand_in_only(scene, name, tensor)
    refused = scene.last("c", m.Refused)
    assert refused.code == "layout"
    assert "120 bytes, and the coordinator's max_gradient_bytes is 100" in refused.reason
    assert (scene.results("c")[-1], scene.last("c").nbytes) == ("ab", 80)


def test_a_run_whose_tensors_outgrew_a_lowered_max_gradient_bytes_goes_on():
    scene = Scene("a")
    for tensor in "uvw":
        hand_in_only(scene, "a", tensor)
    last = scene.last("a")
    scene.config = scene.config.model_copy(update={"max_gradient_bytes": 100})
    scene.restart()
    scene.redial("a", holding=last)
    hand_in_only(scene, "a", "u")
    assert scene.last("a").step == 4


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"aggregation": "fedavg"}, 5),
        ({"aggregation": "mean"}, 4),
        ({"aggregation": "mean", "max_peer_norm": 100}, 4),
        ({"aggregation": "sum"}, 8),
        ({"aggregation": "weighted_mean", "peer_weights": {"a": 3, "b": 1, "c": 9}}, 3),
        ({"aggregation": "median"}, 4),
        ({"aggregation": "trimmed_mean"}, 4),
    ],
)
@pytest.mark.parametrize(("gradient", "weight"), [(0.0, 0.0), (math.inf, 0.0), (math.inf, 5.0)])
def test_a_peer_that_overflowed_is_in_no_divisor(settings, expected, gradient, weight):
    scene = Scene("a", "b", "c", **settings)
    scene.hand_in("a", gradient=[2], weight=1.0)
    scene.hand_in("b", gradient=[6], weight=3.0)
    scene.hand_in("c", gradient=[gradient], weight=weight)
    assert last_values(scene, "c") == [expected]
