"""`max_peer_weight` and `max_peer_norm`."""

import random
from logging import WARNING

import numpy as np
import pytest

from gradnet.protocol.coordinator.norm_limit import MAX_CLIPS
from gradnet.reducer.summation import Summation
from gradnet.tensors.rules import NonFiniteError
from gradnet.tensors.tree import NonGradient
from tests.protocol.scene import LARGE, Scene
from tests.robust.reference import clipped, named, vote
from tests.support.group import full, noise
from tests.tensors.aggregation import aggregate, in_shards, pipelined

WEIGHTS = [1.0, 2.0, 3.0, 4.0]
RULES = {
    "fedavg": lambda rows: np.average(rows, axis=0, weights=WEIGHTS),
    "mean": lambda rows: np.mean(rows, axis=0),
    "sum": lambda rows: np.sum(rows, axis=0),
    "median": lambda rows: vote("median", rows),
}


def reduce_all(scene, values):
    """Play the reducer of a large attempt, in which each peer uploads its one of `values`."""
    order = scene.order
    copies = [full(LARGE.nbytes // 4, values[name]).view(np.uint8) for name in scene.contributors]
    summation = Summation(order)
    summation.add(copies, LARGE.nbytes)
    scene.report(summation.result(), summation.wire)


def test_a_weight_over_the_bound_counts_as_the_bound():
    gradients = {"a": full(2, 0), "b": full(2, 8)}
    result = aggregate(gradients, {"a": 10.0, "b": 1e300}, max_peer_weight=30)
    assert (result.gradients.tolist(), result.weight) == ([6, 6], 40)


@pytest.mark.parametrize("rule", RULES)
def test_a_gradient_over_the_bound_is_scaled_down_to_it(rule):
    gradients = [noise(999, seed) * factor for seed, factor in enumerate([1, 1e30, 3, 0.1])]
    result = aggregate(named(gradients), named(WEIGHTS), aggregation=rule, max_peer_norm=50)
    expected = RULES[rule]([clipped(gradient, 50) for gradient in gradients])
    np.testing.assert_allclose(result.gradients, expected, atol=1e-6)


@pytest.mark.parametrize("rule", ["fedavg", "sum"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_gradients_whose_norm_and_sum_overflow_are_scaled_down_too(rule, dtype):
    gradients = named([np.full(4, np.finfo(dtype).max, dtype)] * 2 + [np.full(4, 0.25, dtype)])
    result = aggregate(gradients, aggregation=rule, max_peer_norm=2)
    np.testing.assert_allclose(result.gradients, 2.25 if rule == "sum" else 0.75, rtol=1e-6)


def test_buffers_are_outside_the_norm():
    result = aggregate(
        {"a": {"w": full(4, 1), "count": NonGradient(full(1, 1e9))}}, max_peer_norm=2
    )
    assert (result.gradients["w"].tolist(), result.gradients["count"]) == ([1] * 4, 1e9)


@pytest.mark.parametrize("rule", ["fedavg", "trimmed_mean"])
def test_the_size_of_shards_changes_no_bit(rule):
    trees = named(
        {"w": noise(17_001, n) * 3**n, "h": noise(9_000, n).astype(np.float16)} for n in range(5)
    )
    reducers = [None, in_shards([1]), *(pipelined(random.Random(seed)) for seed in range(3))]
    results = [aggregate(trees, reducer=r, aggregation=rule, max_peer_norm=500) for r in reducers]
    assert len({(result.digest, result.grad_norm) for result in results}) == 1


def test_only_a_step_with_a_gradient_over_the_bound_takes_a_second_attempt():
    scene = Scene("a", "b", max_peer_norm=5)
    for ours in [(3.0, 4.0), (6.0, 8.0), (6.0, 8.0)]:
        scene.hand_in("a", gradient=ours)
        scene.hand_in("b", gradient=(0.0, 1.0))
    assert [scene.record(step).attempts for step in (1, 2, 3)] == [1, 2, 2]
    assert {name: p.grad_norm for name, p in scene.record(2).peers.items()} == {"a": 10, "b": 1}
    assert [peer.clipped for peer in scene.monitor.peers()] == [2, 0]
    assert [line.level for line in scene.logged("scales down the gradient of a")].count(
        WARNING
    ) == 1


def test_a_peer_that_sends_more_with_each_attempt_is_left_out():
    scene = Scene("a", "b", max_peer_norm=1)
    scene.hand_in_large("a", "b")
    for attempt in range(MAX_CLIPS + 2):
        reduce_all(scene, {"a": 10.0**attempt, "b": 0})
    scene.download("b")
    assert scene.results("a") == ["b"]
    assert "grows with each attempt" in scene.record(1).peers["a"].reason


def test_a_peer_that_leaves_once_its_upload_is_in_cannot_slip_past_the_bound():
    scene = Scene("a", "b", max_peer_norm=1)
    scene.hand_in_large("a", "b")
    scene.upload("a")
    scene.leave("a")
    for _ in range(2):
        reduce_all(scene, {"a": 1e9, "b": 0})
    scene.download("b")
    assert (scene.results("b"), scene.last("b").grad_norm) == (["b"], 0)


def test_bytes_that_decode_beyond_the_dtype_cost_only_their_sender_its_place():
    scene = Scene("a", "b", max_peer_norm=1, compression="int8")
    layout = type(LARGE)([LARGE.specs[0]._replace(dtype="float16", shape=(256,))])
    scene.hand_in("a", "b", layout=layout, data=None)
    copies = [
        np.append(full(1, top).view(np.uint8), np.full(256, 127, np.uint8)) for top in (1, 1e9)
    ]
    with pytest.raises(NonFiniteError) as caught:
        Summation(scene.order).add(copies, 260)
    assert caught.value.positions == [1]
