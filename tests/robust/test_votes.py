"""The values of `median` and `trimmed_mean`."""

import ml_dtypes
import numpy as np
import pytest

from gradnet import BackwardPassConfig
from gradnet.errors import ConfigError
from gradnet.tensors.tree import NonGradient
from tests.protocol.scene import Scene, layout_of
from tests.robust.reference import VOTES, clipped, named, norm, vote
from tests.support.group import noise
from tests.tensors.aggregation import aggregate, in_shards

DTYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
each_rule = pytest.mark.parametrize("rule", VOTES)
each_wary_setting = pytest.mark.parametrize(
    "settings", [{"aggregation": "median"}, {"aggregation": "trimmed_mean"}, {"max_peer_norm": 9}]
)


@each_rule
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_matches_the_reference_whatever_the_weights(rule, dtype):
    gradients = named(noise(40_001, seed).astype(dtype) for seed in range(8))
    weights = dict(zip(gradients, [1e9, *range(1, 8)], strict=True))
    result = aggregate(gradients, weights, reducer=in_shards([1, 3]), aggregation=rule)
    assert result.gradients.dtype == dtype
    eps, expected = float(ml_dtypes.finfo(dtype).eps), vote(rule, [*gradients.values()])
    np.testing.assert_allclose(result.gradients.astype(float), expected, rtol=eps, atol=eps)


@each_rule
def test_any_number_of_peers_matches_the_reference(rule):
    for count in [*range(1, 35), 50]:
        gradients = [noise(500, seed).round(1) for seed in range(count)]  # With ties.
        result = aggregate(named(gradients), aggregation=rule)
        np.testing.assert_allclose(result.gradients, vote(rule, gradients), atol=1e-6)


@pytest.mark.parametrize("fraction", [0, 0.1, 0.124, 0.125, 0.3, 0.49])
@pytest.mark.parametrize("count", [8, 10])
def test_the_trimmed_fraction_is_scipys(fraction, count):
    gradients = [noise(100, seed) for seed in range(count)]
    result = aggregate(named(gradients), aggregation="trimmed_mean", trim_fraction=fraction)
    np.testing.assert_allclose(result.gradients, vote("trimmed", gradients, fraction), atol=1e-6)


@each_rule
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_largest_finite_values_give_a_finite_result(rule, dtype):
    largest = ml_dtypes.finfo(dtype).max
    ours = np.array([largest, -largest], dtype)
    result = aggregate(named([ours] * 7 + [-ours]), aggregation=rule)
    assert result.gradients.tolist() == ours.tolist()


@each_rule
def test_a_zero_has_one_sign_however_zeros_are_sorted(rule):
    signs = np.sign(noise((5, 200)))
    result = aggregate(named(signs * np.float32(0)), aggregation=rule)
    assert result.gradients.tobytes() == bytes(800)


@each_rule
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_a_non_finite_contribution_is_left_out_and_not_merely_outvoted(rule, bad, weight):
    gradients = named(noise(20_000, seed) for seed in range(6))
    gradients["p02"][-1] = bad
    weights = dict.fromkeys(gradients, 1.0) | {"p02": weight}
    result = aggregate(gradients, weights, aggregation=rule)
    del gradients["p02"]
    assert result.contributors == [*gradients]
    np.testing.assert_allclose(result.gradients, vote(rule, [*gradients.values()]), atol=1e-6)


@each_rule
@pytest.mark.parametrize("voters", [1, 2, 5])
def test_a_contribution_without_weight_has_no_vote(rule, voters):
    gradients = [noise(100, seed) for seed in range(8)]
    weights = named([0.0] * (8 - voters) + [1.0] * voters)
    result = aggregate(named(gradients), weights, aggregation=rule)
    np.testing.assert_allclose(result.gradients, vote(rule, gradients[-voters:]), atol=1e-6)


@each_rule
def test_the_aggregate_is_still_clipped(rule):
    gradients = [noise(100, seed) for seed in range(8)]
    result = aggregate(named(gradients), aggregation=rule, gradient_clipping=0.5)
    assert result.grad_norm == pytest.approx(norm(vote(rule, gradients)))
    np.testing.assert_allclose(result.gradients, clipped(vote(rule, gradients), 0.5), atol=1e-6)


@each_wary_setting
def test_buffers_are_put_to_the_vote(settings):
    buffers = [noise(9, seed) * (1e30 if seed < 2 else 1) for seed in range(8)]
    trees = named({"w": noise(3), "running_mean": NonGradient(buffer)} for buffer in buffers)
    result = aggregate(trees, **settings)
    expected = vote(settings.get("aggregation", "median"), buffers)
    np.testing.assert_allclose(result.gradients["running_mean"], expected, atol=1e-6)


@each_wary_setting
def test_scalars_and_the_note_are_put_to_the_vote(settings):
    scene, losses = Scene(*"abcdefgh", **settings), [1e308, 1e308, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0]
    for name, loss in zip("abcdefgh", losses, strict=True):
        note, scalars = b"lr=1e9" if name in "ab" else b"lr=0.1", {"loss": loss, name: 3.0}
        scene.hand_in(name, weight=loss, scalars=scalars, note=note)
    commit = scene.last("c")
    assert commit.scalars["loss"] == vote(settings.get("aggregation", "median"), losses)
    assert (commit.scalars["c"], commit.note) == (3, b"lr=0.1")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"aggregation": "median", "compression": "topk:0.1"}, "can't be used with topk"),
        ({"aggregation": "trimmed_mean", "compression": "topk:0.1"}, "can't be used with topk"),
        ({"trim_fraction": 0.1}, "trim_fraction needs aggregation trimmed_mean"),
        ({"aggregation": "trimmed_mean", "trim_fraction": 0.5}, "less than 0.5"),
        ({"max_peer_norm": 0}, "max_peer_norm"),
        ({"max_peer_weight": -1}, "max_peer_weight"),
    ],
)
def test_settings_that_make_no_sense_are_refused(settings, words):
    with pytest.raises(ConfigError, match=words):
        BackwardPassConfig(**settings)


@each_wary_setting
def test_one_peer_does_not_decide_the_shape_of_a_tensor_that_the_others_lack(settings):
    scene = Scene(*"abcde", **settings)

    def hand_in(names, late):
        layout = layout_of(w=(1,), late=late)
        scene.hand_in(*names, layout=layout, data=bytes(layout.nbytes))

    for honest in (None, (4,)):
        hand_in("a", (1,))
        hand_in("bcde", honest)
    assert scene.results("b") == ["abcde", "bcde"]
