"""Each aggregation with each codec, bound and topology, against float64."""

import numpy as np
import pytest

import gradnet
from tests.support.group import assert_one_answer, noise, step

GRADIENTS = [noise(40_001, seed) * scale for seed, scale in enumerate([1, 1, 1, 10])]
WEIGHTS = [1, 7, 100, 20]
FIXED = {"a": 5, "b": 2, "c": 1, "d": 1}
TOLERANCES = {"none": 1e-5, "bf16": 0.005, "int8": 0.02, "int4": 0.25, "topk:0.5": 0.1}
AGGREGATIONS = ["fedavg", "mean", "sum", "weighted_mean", "median", "trimmed_mean"]
REFUSED = [("median", "topk:0.5"), ("trimmed_mean", "topk:0.5")]
ALLOWED = [(a, c) for a in AGGREGATIONS for c in TOLERANCES if (a, c) not in REFUSED]


def exact(aggregation, max_peer_weight=np.inf, max_peer_norm=np.inf):
    rows = np.array(GRADIENTS, np.float64)
    rows *= np.minimum(1, max_peer_norm / np.linalg.norm(rows, axis=1, keepdims=True))
    return {
        "fedavg": np.average(rows, 0, np.minimum(WEIGHTS, max_peer_weight)),
        "mean": rows.mean(0),
        "sum": rows.sum(0),
        "weighted_mean": np.average(rows, 0, list(FIXED.values())),
        "median": np.median(rows, 0),
        "trimmed_mean": np.sort(rows, 0)[1:-1].mean(0),
    }[aggregation]


@pytest.mark.parametrize("bounded", [False, True], ids=["free", "bounded"])
@pytest.mark.parametrize(("aggregation", "compression"), ALLOWED)
async def test_the_results_follow_the_exact_ones(
    coordinator, join, aggregation, compression, bounded
):
    sparse = compression.startswith("topk")
    bounds = {"max_peer_weight": 50} if bounded else {}
    bounds |= {"max_peer_norm": 400} if bounded and not sparse else {}
    expected = exact(aggregation, **bounds)
    clip = 0.8 * np.linalg.norm(expected) if bounded else None
    settings = {"aggregation": aggregation, "compression": compression, "gradient_clipping": clip}
    settings |= {"peer_weights": FIXED} if aggregation == "weighted_mean" else {}
    hub = coordinator(bandwidth="1Gbit", **settings, **bounds)
    listening = {"listen": "127.0.0.1:0", "bandwidth": "1Gbit"}
    peers = [await join(hub.url, name, **listening if name < "c" else {}) for name in FIXED]
    unclipped = []
    for _ in range(8 if sparse else 2):
        result, *others = await step(peers, GRADIENTS, WEIGHTS)
        assert_one_answer([result, *others])
        assert result.contributors == list(FIXED)
        norm = np.linalg.norm(result.gradients)
        assert norm == pytest.approx(min(result.grad_norm, clip or np.inf), rel=1e-4)
        unclipped.append(result.gradients * (result.grad_norm / norm))
    error = np.linalg.norm(np.mean(unclipped, 0) - expected) / np.linalg.norm(expected)
    assert error < TOLERANCES[compression]


@pytest.mark.parametrize(("aggregation", "compression"), REFUSED)
def test_a_vote_on_topk_is_refused_at_start_up(coordinator, aggregation, compression):
    with pytest.raises(gradnet.ConfigError, match="voted down"):
        coordinator(aggregation=aggregation, compression=compression)


def test_a_bound_on_a_peers_norm_with_topk_is_refused_at_start_up(coordinator):
    with pytest.raises(gradnet.ConfigError, match="max_peer_norm can't be used with topk"):
        coordinator(max_peer_norm=1, compression="topk:0.01")
