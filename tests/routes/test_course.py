"""`/history`, `/events`, and stragglers over real sockets."""

import asyncio

import numpy as np
import pytest

from tests.support.group import STREAMED, full, step
from tests.support.waiting import until_async


async def test_history_has_the_weighted_loss_and_the_norm_before_clipping(group):
    hub, a, b = await group("ab", gradient_clipping=1)
    for loss in (4.0, 2.0, 1.0):
        await asyncio.gather(
            a.aggregate(np.array([3.0, 4.0]), weight=1, scalars={"loss": loss}),
            b.aggregate(np.array([3.0, 4.0]), weight=3, scalars={"loss": 0.0}),
        )
    points = hub.get("/history")
    assert [point["scalars"]["loss"] for point in points] == [1.0, 0.5, 0.25]
    last = {"step": 3, "grad_norm": 5, "contributors": 2, "weight": 4, "gradient_bytes": 16}
    assert {key: points[-1][key] for key in last} == last
    assert hub.get("/history?last=2") == points[1:]
    assert hub.stats()["scalars"] == {"loss": 0.25}
    assert [peer["weight"] for peer in hub.get("/peers")] == [3, 9]


async def test_history_tells_what_compression_saves(group, size):
    hub, a = await group("a", compression="bf16")
    await step([a], [full(size, 1)])
    (point,) = hub.get("/history")
    assert point["gradient_bytes"] == 4 * size
    assert point["wire_bytes"] == pytest.approx(2 * size, rel=0.01)


async def test_events_tell_joins_failures_and_pauses_in_order(group):
    hub, a, b = await group("ab", min_peers=2)
    await step([a, b], [full(2, 1), full(2, np.nan)])
    await b.close()
    await until_async(lambda: hub.stats()["state"] == "paused")
    events = hub.get("/events")
    told = [(event["kind"], event["peer"]) for event in events]
    assert told == [
        ("started", None),
        ("joined", "a"),
        ("joined", "b"),
        ("left_out", "b"),
        ("left", "b"),
        ("paused", None),
    ]
    assert [event["number"] for event in events] == list(range(1, len(events) + 1))
    assert hub.get(f"/events?after={len(events) - 1}") == events[-1:]


@pytest.mark.parametrize(
    ("stream", "size", "rate"),
    [("upload", STREAMED, 2e6), ("download", STREAMED, 2e6), ("control", 25_000, 2e5)],
)
async def test_a_peer_on_a_slow_link_is_found(group, join, relay, stream, size, rate):
    hub, *quick = await group("ab")
    link = relay(hub.url)
    link.throttle(stream, rate)
    peers = [*quick, await join(link.url, "far")]
    for _ in range(20):
        await step(peers, [full(size, 1)] * 3)
        if hub.stats()["stragglers"]:
            break
    found = {peer["name"]: peer["straggling"] for peer in hub.get("/peers")}
    assert found == {"a": None, "b": None, "far": "network"}
    assert ("straggling", "far") in [(e["kind"], e["peer"]) for e in hub.get("/events")]
