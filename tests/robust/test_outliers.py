"""Whom `/peers` points at, on gradients that are a common signal plus each peer's noise."""

from logging import WARNING

import numpy as np
import pytest

from gradnet.cli.tables import peers_table
from tests.protocol.scene import Scene
from tests.robust.reference import norm, vote
from tests.support.group import noise

NAMES = "abcdefgh"
SIGNAL = noise(200)


def play(scene, steps, faults=None, signal=SIGNAL, spread=1.0):
    """Returns the outliers. `faults` has a factor for some peers' gradients."""
    random = np.random.default_rng(scene.stats.step + 1)
    for _ in range(steps):
        for name in sorted(scene.members):
            gradient = signal + spread * random.standard_normal(len(signal))
            scene.hand_in(name, gradient=gradient * (faults or {}).get(name, 1))
    return "".join(name for name, peer in reports(scene).items() if peer.outlier)


def reports(scene):
    return scene.peers


def test_the_first_steps_figures_are_numpys():
    scene, gradients = (
        Scene(*NAMES, aggregation="median"),
        [SIGNAL + noise(200, n) for n in range(8)],
    )
    for name, gradient in zip(NAMES, gradients, strict=True):
        scene.hand_in(name, gradient=gradient)
    result = vote("median", gradients)
    distances = np.array([norm(gradient - result) for gradient in gradients])
    cosines = [gradient @ result / norm(gradient) / norm(result) for gradient in gradients]
    peers = reports(scene).values()
    assert [peer.distance for peer in peers] == pytest.approx(distances / np.median(distances))
    assert [peer.cosine for peer in peers] == pytest.approx(cosines, abs=1e-5)


@pytest.mark.parametrize("factor", [-1, 0, 100, 1e35])
@pytest.mark.parametrize(
    "settings", [{"aggregation": "median"}, {"aggregation": "sum", "max_peer_norm": 30}]
)
def test_faulty_peers_are_named_with_one_warning_each(settings, factor):
    scene = Scene(*NAMES, **settings)
    assert play(scene, 15, {"a": factor, "f": factor}) == "af"
    assert [line.level for line in scene.logged("is an outlier")] == [WARNING] * 2


@pytest.mark.parametrize(("signal", "spread"), [(1, 0), (1, 1e-6), (1, 1), (1, 3), (0, 1), (0, 0)])
def test_honest_peers_are_spared_at_any_level_of_noise(signal, spread):
    scene = Scene(*NAMES, aggregation="trimmed_mean")
    play(scene, 60, signal=signal * SIGNAL, spread=spread)
    assert not scene.logged("outlier")


def test_one_freak_step_makes_no_outlier():
    scene = Scene(*NAMES, aggregation="median")
    play(scene, 1, {"a": 1e30})
    play(scene, 20)
    assert not scene.logged("outlier")


def test_the_flag_outlasts_a_reconnection_and_goes_once_the_peer_is_mended():
    scene = Scene(*NAMES, aggregation="median")
    play(scene, 10, {"a": -1})
    scene.leave("a")
    scene.join("a", from_step=11)
    assert "outlier" in next(iter(peers_table([reports(scene)["a"]]).columns[1].cells))
    assert play(scene, 60) == ""
    assert scene.logged("a is no longer an outlier")


def test_nothing_is_measured_by_default():
    scene = Scene(*NAMES)
    assert play(scene, 12, {"a": 100}) == ""
    assert (reports(scene)["a"].distance, scene.record(1).peers["a"].grad_norm) == (None, None)
