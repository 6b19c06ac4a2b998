"""What a caller sees when its peer's membership ends unannounced."""

import signal

import pytest

import gradnet
from tests.support.group import begin, full, handed_in
from tests.support.waiting import until_async


async def test_a_killed_coordinator_gives_an_error_instead_of_a_hang(daemon, join):
    hub = daemon(start_peers=2)
    call = begin(await join(hub.url, "a"), full(2, 1))
    await handed_in(hub, "a")
    hub.signal(signal.SIGKILL)
    with pytest.raises(gradnet.DisconnectedError, match="lost the coordinator"):
        await call


async def test_a_peer_dropped_for_silence_is_told_so(coordinator, join, relay):
    hub = coordinator(heartbeat_timeout=1)
    link = relay(hub.url)
    a = await join(link.url, "a")
    link.swallow("control")
    await until_async(lambda: hub.stats()["lost_peers"])
    with pytest.raises(gradnet.DisconnectedError, match=r"no sign of life|was silent"):
        await a.aggregate(full(2, 1))
