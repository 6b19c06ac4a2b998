"""Nothing outlives `close`. The coordinator is in this process too, so its end counts as well."""

import asyncio
import contextlib
import gc
import threading
import weakref

import psutil
import pytest

import gradnet
from gradnet.tensors.buffers import BufferPool
from tests.support.group import STREAMED, begin, full, handed_in, step
from tests.support.waiting import until, until_async


@pytest.fixture(autouse=True)
def _no_collector():
    """What only the cycle collector would free counts as leaked."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def in_use():
    return threading.active_count(), psutil.Process().num_fds()


def within(limits):
    return all(count <= limit for count, limit in zip(in_use(), limits, strict=True))


@pytest.mark.parametrize("token", ["right", "wrong"])
def test_a_blocking_peer_leaves_no_thread_or_descriptor(coordinator, size, token):
    hub = coordinator(token="right")
    hub.stats()  # With its first connection, libuv opens a descriptor for good.
    before = in_use()
    for _ in range(3):
        with (
            contextlib.suppress(gradnet.AuthenticationError),
            gradnet.connect(hub.url, token=token, listen="127.0.0.1:0") as peer,
        ):
            peer.aggregate(full(size, 1))
    assert hub.stats()["committed_steps"] == (token == "right")
    assert until(lambda: within(before))


async def test_a_peer_closed_in_mid_upload_leaves_no_task_or_descriptor(group, join, relay):
    hub, a = await group("a", aggregation="median")  # Else b would sum all, and upload nothing.
    link = relay(hub.url)
    tasks, before = asyncio.all_tasks(), in_use()
    b = await join(link.url, "b", listen="127.0.0.1:0")
    stall = link.stall("upload", after=100_000)
    calls = [begin(peer, full(10 * STREAMED, 1)) for peer in (a, b)]
    await until_async(lambda: stall.hits)
    await b.close()
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [gradnet.Result, gradnet.DisconnectedError]
    await a.close()
    assert asyncio.all_tasks() <= tasks
    assert hub.stats()["total_gradient_bytes"] == 0
    peers_ends = {c.raddr.port for c in psutil.Process().net_connections() if c.raddr}
    assert int(link.url.rpartition(":")[2]) not in peers_ends
    stall.release()
    await until_async(lambda: within(before))


async def test_a_peer_does_not_hold_on_to_results(group, size):
    _, a = await group("a")
    memory = weakref.ref((await a.aggregate(full(size, 1))).gradients.base)
    assert await until_async(lambda: memory() is None)


async def test_a_peer_does_not_hold_on_to_the_callers_gradients(group, size):
    _, a = await group("a")
    given = full(size, 1)
    memory = weakref.ref(given)
    await a.aggregate(given)
    del given
    await a.aggregate(full(size, 2))
    assert memory() is None


async def test_a_coordinator_stopped_in_mid_step_leaves_nothing(group, size):
    gradnet.connect((await group(""))[0].url).close()  # libuv opens a few descriptors for good.
    before = in_use()
    hub, a, b = await group("ab")
    await step([a, b], [full(size, 1)] * 2)
    call = begin(a, full(size, 1))
    await handed_in(hub, "a", 2)
    hub.stop()
    await asyncio.gather(call, a.close(), b.close(), return_exceptions=True)
    assert await until_async(lambda: within(before))


async def test_a_fetch_that_falls_behind_retention_holds_no_result_and_fails(group, join, relay):
    hub, a = await group("a", retain_steps=2)
    gradient, link = full(10 * STREAMED, 1), relay(hub.url)
    await a.aggregate(gradient)
    memory = weakref.ref(hub._coordinator.state.run.steps.history.get(1).payload)
    stall = link.stall("fetch", after=1000)
    b = await join(link.url, "b")
    await until_async(lambda: stall.hits)
    for _ in range(2):
        await a.aggregate(gradient)
    await until_async(lambda: memory() is None)
    stall.release()
    with pytest.raises(gradnet.OutOfStepError, match=r"fell too far behind.*retain_steps"):
        await b.missed()
    assert b.step <= 1


async def test_a_dropped_attempt_keeps_no_result_in_memory(coordinator, join, relay, monkeypatch):
    taken, take = [], BufferPool.take

    def note(self, nbytes):
        taken.append(weakref.ref(flat := take(self, nbytes)))
        return flat

    monkeypatch.setattr(BufferPool, "take", note)
    hub = coordinator(min_peers=2)
    link = relay(hub.url)
    link.stall("upload", after=2 * STREAMED)
    a, b = await join(hub.url, "a"), await join(link.url, "b")
    calls = [begin(peer, full(STREAMED, 1)) for peer in (a, b)]
    await until_async(lambda: len(taken) == 4)  # Two results, the rings and the sum.
    await b.close()
    await until_async(lambda: all(ref() is None for ref in taken))
    await a.close()
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(error, gradnet.DisconnectedError) for error in errors)
