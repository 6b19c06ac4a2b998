"""Peers in the test's own process, gradients for them, and what their results should be."""

import asyncio
import contextlib

import numpy as np
import pytest

import gradnet
from tests.support.relay import Relay
from tests.support.waiting import until_async

INLINE = 1_001
"""So many float32 values ride in a control message."""
STREAMED = 600_001
"""So many are streamed: more than two of the reducer's windows, and no whole number of blocks."""


@pytest.fixture(params=[INLINE, STREAMED], ids=["inline", "streamed"])
def size(request):
    """Runs a test once on each data path."""
    return request.param


@pytest.fixture
async def join(stopped_later):  # It names `stopped_later` so that peers leave before servers stop.
    """`await join(url, name, **options)` gives a peer that is closed when the test ends."""
    async with contextlib.AsyncExitStack() as stack:
        yield lambda url, name, **options: stack.enter_async_context(
            gradnet.connect_async(url, name=name, **options)
        )


@pytest.fixture
def group(coordinator, join):
    """`hub, a, b = await group("ab", **settings)` gives a coordinator and its members."""

    async def start(names, **settings):
        hub = coordinator(**settings)
        return hub, *[await join(hub.url, name, token=hub.token) for name in names]

    return start


@pytest.fixture
def relay(stopped_later):
    """`relay(url)` starts a `Relay` to that coordinator."""
    return lambda url: stopped_later(Relay(url))


def noise(size, seed=0):
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def full(size, value):
    return np.full(size, value, np.float32)


def begin(peer, gradients, **options):
    """Hand in, without waiting for the result."""
    return asyncio.create_task(peer.aggregate(gradients, **options))


async def step(peers, gradients, weights=None):
    """Each peer's result of one step."""
    calls = zip(peers, gradients, weights or [1] * len(peers), strict=True)
    return await asyncio.gather(*(peer.aggregate(g, weight=weight) for peer, g, weight in calls))


async def handed_in(hub, name, number=1):
    """Wait until the coordinator has the contribution of `name` to step `number`."""

    def arrived():
        records = [record for record in hub.get("/steps") if record["step"] == number]
        return records and records[0]["peers"].get(name, {}).get("handed_in_after") is not None

    await until_async(arrived)


def assert_mean(result, gradients, weights=None):
    """The result is the weighted mean, as float64 gives it."""
    expected = np.average(np.array(gradients, np.float64), axis=0, weights=weights)
    np.testing.assert_allclose(result.gradients, expected, rtol=1e-5, atol=1e-6)


def assert_one_answer(results):
    """Results that hold one array each are the same to the bit."""
    answers = {(r.step, r.digest, r.grad_norm, r.gradients.tobytes()) for r in results}
    assert len(answers) == 1
