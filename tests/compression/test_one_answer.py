"""A compressed result has the same bits on every peer, whoever summed it and however it came."""

import asyncio

import numpy as np
import pytest

from tests.compression.support import CODECS, RAGGED
from tests.support import http
from tests.support.group import STREAMED, assert_one_answer, noise, step
from tests.support.waiting import until_async

pytestmark = pytest.mark.parametrize("name", CODECS)
LISTEN = {"listen": "127.0.0.1:0"}


async def steps(peers, count, size=RAGGED):
    """The first peer's results, which must be those of all."""
    found = []
    for _ in range(count):
        gradients = [noise(size, [peer.step, seed]) for seed, peer in enumerate(peers)]
        results = await step(peers, gradients, [1, 7, 3][: len(peers)])
        assert_one_answer(results)
        found.append(results[0])
    return found


def assert_equal(first, second):
    for ours, theirs in zip(first, second, strict=True):
        assert ours.grad_norm == theirs.grad_norm
        np.testing.assert_array_equal(ours.gradients.view(np.uint32), theirs.gradients.view("u4"))


async def test_listening_peers_change_no_bit_of_the_stars_results(coordinator, join, name):
    async def run(*options):
        hub = coordinator(compression=name, gradient_clipping=100)
        peers = [await join(hub.url, n, **own) for n, own in zip("abc", options, strict=True)]
        return peers, await steps(peers, 4, STREAMED)

    _, star = await run({}, {}, {})
    for options in ((LISTEN, LISTEN, LISTEN), ({}, LISTEN, {})):
        peers, results = await run(*options)
        assert_equal(star, results)
        stats = await asyncio.to_thread(http.get, peers[1].listen_url + "/stats")
        assert stats["shares_reduced"]


@pytest.mark.parametrize("options", [{}, LISTEN], ids=["star", "listening"])
async def test_a_peer_that_fetches_late_gets_the_same_bits(coordinator, join, name, options):
    hub = coordinator(compression=name, gradient_clipping=100)
    a, b, late = [await join(hub.url, each, **options) for each in "abc"]
    await steps([a, b, late], 1, STREAMED)
    async with late.away():
        results = await steps([a, b], 2, STREAMED)
    fetched = [await late.aggregate(noise(STREAMED))] + [r async for r in late.missed()]
    assert_equal(results, fetched)


async def test_a_restart_from_the_journal_changes_no_bit(coordinator, join, name, tmp_path):
    unbroken = coordinator(compression=name)
    expected = await steps([await join(unbroken.url, each) for each in "ab"], 4)

    hub = coordinator(compression=name, state_dir=tmp_path)
    peers = [await join(hub.url, each) for each in "ab"]
    results = await steps(peers, 2)
    hub.stop()
    hub = coordinator(listen=hub.url.removeprefix("http://"), compression=name, state_dir=tmp_path)
    await until_async(lambda: hub.stats()["members"] == 2)
    assert_equal(expected, results + await steps(peers, 2))
