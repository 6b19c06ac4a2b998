"""Real peers and reducers: who reduces, and that it changes no bit."""

import numpy as np
import pytest

from tests.protocol.network_scene import NetworkScene
from tests.robust.reference import VOTES, clipped, norm, vote
from tests.sharded.site import Site
from tests.support.group import INLINE, assert_one_answer, noise, step

SIZE = 150_001
BOUND = 500
GRADIENTS = [noise(SIZE, 0), np.sign(noise(SIZE, 1)) * 1e6, noise(SIZE, 2), noise(SIZE, 3)]
BOUNDED = [clipped(gradient, BOUND) for gradient in GRADIENTS]
SETTINGS = {
    "median": ({"aggregation": "median"}, vote("median", GRADIENTS)),
    "trimmed_mean": ({"aggregation": "trimmed_mean"}, vote("trimmed_mean", GRADIENTS)),
    "bound": ({"max_peer_norm": BOUND}, np.mean(BOUNDED, axis=0)),
}


async def two_steps(reducers, settings):
    """The last result, the figures on each peer, and who reduced. The second step has residuals."""
    async with Site(**settings) as site:
        peers = await site.join("abcd", bandwidth="1Gbit")
        for name in reducers:
            await site.reducer(name, bandwidth="1Gbit")
        for _ in range(2):
            results = await step(peers, GRADIENTS)
            assert_one_answer(results)
        assert [(await site.stats_of(peer))["shares_reduced"] for peer in peers] == [0] * 4
        norms = [part["grad_norm"] for part in site.hub.get("/steps/2")["peers"].values()]
        distances = [peer["distance"] for peer in site.hub.get("/peers")]
        return results[0], (norms, distances), set(site.shares())


@pytest.mark.parametrize(
    ("case", "compression", "tolerance"),
    [
        *((case, "none", 1e-6) for case in SETTINGS),
        ("median", "int8", 0.06),
        ("trimmed_mean", "bf16", 0.06),
        ("bound", "fp16", 0.01),
    ],
)
async def test_dedicated_reducers_give_the_coordinators_bits_and_peers_get_no_share(
    case, compression, tolerance
):
    settings, expected = SETTINGS[case]
    settings = settings | {"compression": compression, "bandwidth": "1Gbit"}
    alone, figures, reducers = await two_steps("", settings)
    assert reducers == {"coordinator"}
    np.testing.assert_allclose(alone.gradients, expected, atol=tolerance)
    np.testing.assert_allclose(figures[0], [*map(norm, GRADIENTS)], rtol=tolerance)
    shared, same_figures, reducers = await two_steps("xy", settings)
    assert reducers - {"coordinator"} == {"x", "y"}
    assert_one_answer([alone, shared])
    assert same_figures == figures


def test_a_reducer_that_reports_no_norms_fails_the_attempt():
    scene = NetworkScene(outbound="abc", reducers="x", max_peer_norm=1)
    scene.begin(*"abc")
    assert "x" in scene.fractions
    scene.reduce()
    assert scene.logged("the share of x failed: it didn't measure the contributions")
    assert not scene.results("a")


def test_a_bound_on_weight_alone_leaves_peers_their_shares():
    assert set(NetworkScene("abc", max_peer_weight=9).run_step(*"abc")) >= set("abc")


@pytest.mark.parametrize("rule", VOTES)
async def test_small_gradients_match_the_reference(group, rule):
    _, *peers = await group("abcd", aggregation=rule)
    gradients = [gradient[:INLINE] for gradient in GRADIENTS]
    results = await step(peers, gradients)
    assert_one_answer(results)
    np.testing.assert_allclose(results[0].gradients, vote(rule, gradients), atol=1e-6)


@pytest.mark.parametrize("compression", ["int8", "bf16"])
async def test_error_feedback_does_not_build_up_under_a_median(group, compression):
    _, *peers = await group("abcd", aggregation="median", compression=compression)
    gradients = [gradient[:INLINE] for gradient in GRADIENTS]
    results = [(await step(peers, gradients))[0].gradients for _ in range(30)]
    assert np.abs(results - vote("median", gradients)).max() < 0.06
