"""Whoever does the summing, the result is the star's to the bit, and near float64's."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

from tests.sharded.site import ANY_PORT, Site
from tests.support.group import INLINE, assert_mean, noise, step

NAMES = "cab"  # They join in another order than that of the sum.
WEIGHTS = [3, 17, 8]
RULES = {
    "fedavg": np.array(WEIGHTS) / sum(WEIGHTS),
    "mean": np.ones(3) / 3,
    "sum": np.ones(3),
    "weighted_mean": np.array([1, 5, 1]) / 7,
}
_of_the_star = {}


async def all_listen(site):
    await site.join(NAMES)
    return set(NAMES)


async def one_listens(site):
    for name in NAMES:
        await site.peer(name, listen=ANY_PORT if name == "a" else None)
    return {"a"}


async def spares_alone(site):
    await site.join(NAMES, listen=None)
    await site.reducer("x")
    await site.reducer("y")
    return {"x", "y"}


async def every_home(site):
    """Unequal shares, and a peer whose proxy blocks the upgrade to a stream."""
    await site.peer("c", bandwidth="1Gbit")
    await site.peer("a", bandwidth="1100Mbit")
    await site.peer("b", site.relay(site.hub.url, upgrades=False).url, listen=None)
    await site.reducer("x", bandwidth="700Mbit")
    return {"coordinator", "c", "a", "x"}


async def star(site):
    await site.join(NAMES, listen=None)
    return {"coordinator"}


@cache
def one_vector(seed):
    return {"w": noise(300_001, seed)}


@cache
def mixed_dtypes(seed):
    dtypes = [np.float16, np.float64, ml_dtypes.bfloat16, np.float32]
    return {
        str(i): noise(70_001 + 1001 * i, 10 * seed + i).astype(dtype)
        for i, dtype in enumerate(dtypes)
    }


@cache
def some_missing(seed):
    """Each lacks another tensor, and all lack the last."""
    tensors = {str(i): noise(150_003, 10 * seed + i) for i in range(3)}
    return tensors | {str(seed % 3): None, "unused": None}


@cache
def many_tensors(seed):
    sizes = np.random.default_rng(0).integers(0, 600, 300)
    return {str(i): noise((size, 3), 1000 * seed + i).T for i, size in enumerate(sizes)}


async def two_steps(topology, make, **settings):
    async with Site(bandwidth="1Gbit", **settings) as site:
        reducers = await topology(site)
        results = [
            await step(site.peers, [make(3 * number + i) for i in range(3)], WEIGHTS)
            for number in range(2)
        ]
        assert site.shares().keys() - {"coordinator"} == reducers - {"coordinator"}
        assert "coordinator" in site.shares() or "coordinator" not in reducers
        assert site.hub.stats()["retries"] == 0
        return results, site.hub.get("/steps/2")["layer_norms"]


def bits(result):
    tensors = {k: g if g is None else (g.dtype, g.tobytes()) for k, g in result.gradients.items()}
    return result.digest, result.grad_norm, result.weight, result.contributors, tensors


async def as_the_star(topology, make, **settings):
    """The first result, once all are found equal to the star's."""
    if (key := (make, repr(settings))) not in _of_the_star:
        _of_the_star.clear()
        _of_the_star[key] = await two_steps(star, make, **settings)
    expected, expected_norms = _of_the_star[key]
    found, norms = await two_steps(topology, make, **settings)
    for results, (reference, *_) in zip(found, expected, strict=True):
        assert all(bits(result) == bits(reference) for result in results)
    assert norms == expected_norms
    return found[0][0]


def assert_as_float64(result, make, factors, bound=np.inf):
    given, sums = [make(i) for i in range(3)], {}
    for key in given[0]:
        terms = zip(factors, given, strict=True)
        if terms := [f * g[key].astype(np.float64) for f, g in terms if g[key] is not None]:
            sums[key] = sum(terms)
    norm = np.sqrt(sum((total**2).sum() for total in sums.values()))
    assert result.grad_norm == pytest.approx(norm, rel=1e-3)
    assert {key for key, array in result.gradients.items() if array is not None} == sums.keys()
    for key, total in sums.items():
        found, scale = result.gradients[key], min(1, bound / result.grad_norm)
        error = 8 * float(ml_dtypes.finfo(found.dtype).eps)
        assert np.allclose(found.astype(np.float64) / scale, total, error, error)


@pytest.mark.parametrize("topology", [all_listen, one_listens, spares_alone, every_home])
@pytest.mark.parametrize("make", [one_vector, mixed_dtypes, some_missing, many_tensors])
async def test_a_clipped_result_is_the_same_in_any_topology(topology, make):
    result = await as_the_star(topology, make, gradient_clipping=100)
    assert result.grad_norm > 100
    assert_as_float64(result, make, RULES["fedavg"], bound=100)


@pytest.mark.parametrize("rule", RULES)
async def test_every_rule_gives_what_the_star_gives(rule):
    weights = {"a": 5} if rule == "weighted_mean" else {}
    result = await as_the_star(every_home, mixed_dtypes, aggregation=rule, peer_weights=weights)
    assert_as_float64(result, mixed_dtypes, RULES[rule])


@pytest.mark.parametrize("compression", ["bf16", "int8", "int4", "topk:0.1"])
async def test_a_compressed_result_is_the_same_in_any_topology(compression):
    result = await as_the_star(every_home, one_vector, compression=compression)
    exact = np.average([one_vector(i)["w"] for i in range(3)], axis=0, weights=WEIGHTS)
    assert np.corrcoef(result.gradients["w"], exact)[0, 1] > 0.5


@pytest.mark.parametrize("size", [INLINE, 32 * 1024 + 1], ids=["inline", "barely streamed"])
async def test_a_gradient_may_have_fewer_blocks_than_there_are_reducers(site, size):
    site = await site()
    gradients = [noise(size, seed) for seed in range(12)]
    for result in await step(await site.join("abcdefghijkl"), gradients):
        assert_mean(result, gradients)
    assert site.hub.stats()["retries"] == 0
