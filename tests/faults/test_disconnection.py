"""What a caller sees when its peer loses the coordinator unannounced."""

import asyncio
import re
import signal

import pytest

import gradnet
from tests.support import http
from tests.support.group import assert_mean, begin, full, handed_in, noise
from tests.support.waiting import until_async


async def test_a_killed_coordinator_gives_an_error_after_reconnect_timeout(daemon, join):
    hub = daemon(start_peers=2)
    call = begin(await join(hub.url, "a", reconnect_timeout="200ms"), full(2, 1))
    await handed_in(hub, "a")
    hub.signal(signal.SIGKILL)
    with pytest.raises(gradnet.DisconnectedError, match=r"lost the .* 0.2 s \(reconnect_timeout"):
        await call


async def test_a_peer_dropped_for_silence_returns_unseen_by_its_caller(coordinator, join, relay):
    hub = coordinator(heartbeat_timeout=1)
    link = relay(hub.url)
    a = await join(link.url, "a")
    await a.aggregate(full(2, 1))
    link.swallow("control")
    result = await a.aggregate(full(2, 5))
    assert (result.step, result.included, result.gradients[0]) == (2, True, 5)
    assert hub.stats()["lost_peers"] >= 1


async def test_a_contribution_outlives_a_cut_connection_and_counts_once(group, join, relay, size):
    hub, a = await group("a", min_peers=2)
    link = relay(hub.url)
    b = await join(link.url, "b", listen="127.0.0.1:0")
    gradients = [noise(size, seed) for seed in range(2)]
    call = begin(b, gradients[1])
    await handed_in(hub, "b")
    link.unplug()
    await until_async(lambda: hub.stats()["lost_peers"])
    link.plug_in()
    for result in [await a.aggregate(gradients[0]), await call]:
        assert_mean(result, gradients)
        assert (result.step, result.weight, result.included) == (1, 2, True)
    stats = await asyncio.to_thread(http.get, b.listen_url + "/stats")
    assert (stats["reconnects"], stats["connected"]) == (1, True)


@pytest.mark.parametrize("stream", ["control", "replies"])
async def test_a_message_that_takes_longer_than_heartbeat_timeout_counts_as_life(
    coordinator, join, relay, stream
):
    hub = coordinator(heartbeat_timeout=1.5)
    link = relay(hub.url)
    a = await join(link.url, "a")
    link.throttle(stream, 64 * 1024)
    gradient = noise(32 * 1024)  # The largest that rides in a message.
    assert_mean(await a.aggregate(gradient), [gradient])
    assert hub.stats()["lost_peers"] == 0


@pytest.mark.parametrize("stream", ["control", "replies"])
async def test_a_link_too_slow_for_heartbeat_timeout_is_named_as_the_cause(
    coordinator, join, relay, stream
):
    link = relay(coordinator(heartbeat_timeout=1).url)
    a = await join(link.url, "a", reconnect_timeout=6)
    gradient = noise(32 * 1024)  # The largest that rides in a message.
    await a.aggregate(gradient)
    link.throttle(stream, 20_000)
    with pytest.raises(gradnet.DisconnectedError, match=r"slower than the 32\.8 KB/s") as raised:
        await a.aggregate(gradient)
    assert "TLS" not in str(raised.value)


async def test_a_link_too_slow_for_the_first_gradient_is_named(coordinator, join, relay, caplog):
    link = relay(coordinator(heartbeat_timeout=1).url)
    a = await join(link.url, "a")
    link.throttle("control", 20_000)
    call = begin(a, noise(32 * 1024))
    await until_async(lambda: re.search(r"keeps failing .* slower than the 32", caplog.text))
    call.cancel()
