"""A real process is killed or frozen. The step commits with the others, and with nothing of it."""

import asyncio
import signal

import pytest

from tests.support.group import assert_mean, assert_one_answer, begin, handed_in, noise, step
from tests.support.waiting import until_async

VICTIM = """
    import sys, numpy, gradnet
    with gradnet.connect(sys.argv[1], name="b") as peer:
        print("joined")
        input()
        peer.aggregate(numpy.full(int(sys.argv[2]), 1e6, "float32"))
"""


@pytest.mark.parametrize("moment", ["before", "during"])
@pytest.mark.parametrize(
    ("blow", "heartbeat_timeout", "reason"),
    [(signal.SIGKILL, "1h", "connection closed"), (signal.SIGSTOP, "1.5s", "heartbeat_timeout")],
    ids=["killed", "frozen"],
)
async def test_a_peer_lost_before_or_during_its_upload_costs_only_its_own_batch(
    group, relay, script, size, blow, heartbeat_timeout, reason, moment
):
    hub, *survivors = await group("ac", timeout="1h", heartbeat_timeout=heartbeat_timeout)
    link = relay(hub.url)
    victim = script(VICTIM, link.url, size)
    await asyncio.to_thread(victim.expect, "joined")
    gradients = [noise(size, seed) for seed in range(2)]
    calls = [begin(peer, gradient) for peer, gradient in zip(survivors, gradients, strict=True)]
    streamed = 4 * size > 128 * 1024
    if moment == "during":
        half = link.swallow("upload" if streamed else "control", after=2 * size)
        victim.tell()
        await until_async(lambda: half.hits)
        if streamed:  # Part of it is in the sum by now.
            await until_async(lambda: hub.stats()["bytes_received"] > 5 * size)
    else:  # A step lists only the peers that were members when it opened.
        await handed_in(hub, "a")
    victim.signal(blow)

    results = await asyncio.gather(*calls)
    assert_one_answer(results)
    assert_mean(results[0], gradients)
    assert (results[0].contributors, results[0].weight) == (["a", "c"], 2)
    record = hub.get("/steps/1")
    assert reason in record["peers"]["b"]["reason"]
    assert (record["attempts"] > 1) == (streamed and moment == "during")

    await step(survivors, gradients)
    assert sorted(hub.get("/steps/2")["peers"]) == ["a", "c"]
    stats = hub.stats()
    assert (stats["failed_steps"], stats["completed_steps"], stats["lost_peers"]) == (1, 1, 1)
    assert stats["total_gradient_bytes"] == 0
