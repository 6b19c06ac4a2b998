"""Streams send from the caller's memory and outlast steps. Neither may show, on either loop."""

import asyncio
import contextlib
import gc
import threading
import weakref

import psutil
import pytest

import gradnet
from gradnet.tensors.buffers import BufferPool
from gradnet.tensors.packing import Packed
from gradnet.transport.loop import new_event_loop
from tests.sharded.site import GRADIENTS, WITHIN_A_SHARE, Site
from tests.support.group import STREAMED, begin, full, step
from tests.support.waiting import until_async

LARGE = 8 * STREAMED
"""More than sockets hold, and so much that it is copied on a thread."""


@pytest.fixture(params=[asyncio.new_event_loop, new_event_loop], ids=["asyncio", "uvloop"])
def run(request):
    """Runs a coroutine. What only the cycle collector would free counts as leaked."""
    gc.collect()
    gc.disable()
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        yield stack.enter_context(asyncio.Runner(loop_factory=request.param)).run


def in_use():
    return len(asyncio.all_tasks()), threading.active_count(), psutil.Process().num_fds()


async def assert_back_to(before):
    await until_async(lambda: all(now <= then for now, then in zip(in_use(), before, strict=True)))


async def group_in(site):
    """Two listening peers, and a reducer behind relays, after one step."""
    await site.join("ab")
    wired = await site.wired(site.reducer, "r")
    await site.step()
    return wired


@pytest.mark.parametrize("home", ["coordinator", "dedicated", "peer"])
def test_arrays_overwritten_after_a_timeout_never_reach_the_result(run, home):
    async def main():
        async with Site() as site:
            link = site.relay(site.hub.url)
            if home == "peer":  # The reducer of `a` waits for `b`, so its own copy is held too.
                link = (await site.wired(site.peer, "a")).front
            else:
                await site.peer("a", listen=None)
            await site.peer("b", link.url if home == "coordinator" else None, listen=None)
            if home == "dedicated":
                link = (await site.wired(site.reducer, "r")).front
            stall = link.stall("upload", WITHIN_A_SHARE)
            given = [full(LARGE, 1), full(LARGE, 3)]
            calls = [begin(p, g, timeout=0.3) for p, g in zip(site.peers, given, strict=True)]
            for call, array in zip(calls, given, strict=True):
                with pytest.raises(gradnet.StepTimeoutError):
                    await call
                array[:] = 1e6
            stall.release()
            return await step(site.peers, given)

    assert all((result.gradients == 2).all() for result in run(main()))


def test_arrays_overwritten_after_a_cancelled_timeout_never_reach_the_result(run, monkeypatch):
    """The cancellation comes while the arrays are being copied."""
    detach = Packed.detach

    async def main():
        def cancelled_meanwhile(packed):
            call.get_loop().call_soon_threadsafe(call.cancel)
            detach(packed)

        monkeypatch.setattr(Packed, "detach", cancelled_meanwhile)
        async with Site() as site:
            link = site.relay(site.hub.url)
            a, b = await site.peer("a", listen=None), await site.peer("b", link.url, listen=None)
            stall, given = link.stall("upload", WITHIN_A_SHARE), full(LARGE, 3)
            other, call = begin(a, full(LARGE, 1)), begin(b, given, timeout=0.3)
            with pytest.raises(asyncio.CancelledError):
                await call
            given[:] = 1e6
            stall.release()
            return await asyncio.gather(other, b.aggregate(given))

    assert all((result.gradients == 2).all() for result in run(main()))


def test_steps_and_dropped_attempts_pile_up_no_task_or_descriptor(run):
    async def main():
        async with Site() as site:
            wired = await group_in(site)
            before = in_use()
            cut = wired.front.cut("upload", WITHIN_A_SHARE)
            for _ in range(8):
                await site.step_until(lambda: "r" in site.shares())
            assert cut.hits
            await assert_back_to(before)

    run(main())


def test_peers_that_come_and_go_leave_nothing_with_those_that_stay(run):
    async def main():
        async with Site() as site:
            await group_in(site)
            before = in_use()
            for name in "cde":
                async with await site.peer(name, from_step="latest") as visitor:
                    await visitor.missed()
                    await site.step()
                site.peers.remove(visitor)
            await site.step()
            await assert_back_to(before)

    run(main())


@pytest.mark.parametrize("stream", ["upload", "download"])
def test_nodes_closed_in_mid_attempt_leave_nothing(run, stream):
    async def close_in_mid_attempt():
        async with Site() as site:
            stall = (await group_in(site)).front.stall(stream, WITHIN_A_SHARE)
            calls = [begin(peer, GRADIENTS[0]) for peer in site.peers]
            await until_async(lambda: stall.hits)
        await asyncio.gather(*calls, return_exceptions=True)

    async def main():
        await close_in_mid_attempt()  # libuv opens a few descriptors for good.
        before = in_use()
        await close_in_mid_attempt()
        await assert_back_to(before)

    run(main())


@pytest.mark.parametrize("stream", [None, "upload", "download"])
def test_no_buffer_outlives_its_step(run, stream, monkeypatch):
    taken, take = [], BufferPool.take

    def note(self, nbytes):
        taken.append(weakref.ref(flat := take(self, nbytes)))
        return flat

    async def main():
        async with Site() as site:
            wired = await group_in(site)
            monkeypatch.setattr(BufferPool, "take", note)
            wired.front.cut(stream, WITHIN_A_SHARE)
            given = [gradient.copy() for gradient in GRADIENTS[:2]]
            taken.extend(map(weakref.ref, given))
            await step(site.peers, given)
            del given
            await site.step()
            assert len(taken) > 2
            # Each of the two results is retained by both peers, or by the coordinator.
            retained = 2 * len(site.peers)
            await until_async(lambda: sum(ref() is not None for ref in taken) <= retained)

    run(main())
