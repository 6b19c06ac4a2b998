"""Bulk work on threads changes no byte, and leaves the event loop free."""

import threading

import numpy as np
import pytest

from gradnet.reducer.summation import Summation
from gradnet.transport import memory_offer, workers
from tests.support.group import STREAMED, assert_mean, begin, noise, step
from tests.support.waiting import WAIT_SECONDS, until_async

GRADIENTS = [noise(3 * STREAMED, seed) for seed in range(3)]


@pytest.fixture(autouse=True)
def jobs(monkeypatch):
    """Use threads whatever the machine's cores. Gives the names of all that they are handed."""
    names, start = set(), workers.start

    def note(work):
        names.add(work.func.__name__)
        return start(work)

    monkeypatch.setattr(workers, "THREADS", 3)
    monkeypatch.setattr(workers, "_CORES", 10_000)
    monkeypatch.setattr(workers, "_load", workers._Load())
    monkeypatch.setattr(workers._load, "_mean", 0)
    monkeypatch.setattr(workers, "start", note)
    return names


@pytest.mark.parametrize(
    ("carrier", "compression", "expected"),
    [
        ("memory", "none", {"copy_into", "_sum"}),
        ("tcp", "int8", {"sendmsg", "_sum", "_take_in"}),
        ("tcp", "none", {"sendmsg", "recv_into", "_sum", "_take_in"}),
        ("tls", "none", {"sendmsg", "recv_into", "_encrypt", "_decrypt", "_sum"}),
    ],
)
async def test_results_are_those_without_threads(
    coordinator, join, monkeypatch, jobs, carrier, compression, expected
):
    async def one_step():
        hub = coordinator(compression=compression, tls_self_signed=carrier == "tls")
        pin = hub.server.tls.fingerprint if hub.server.tls else None
        peers = [await join(hub.url, name, listen=None, tls_fingerprint=pin) for name in "abc"]
        results = await step(peers, GRADIENTS, [1, 2, 4])
        assert hub.stats()["retries"] == 0
        return results

    if carrier != "memory":
        monkeypatch.setattr(memory_offer, "_MAX_RINGS", 0)
    monkeypatch.setattr(workers, "LARGE_BYTES", 20_000)  # Most reads are then large.
    results = await one_step()
    assert jobs >= expected
    jobs.clear()
    monkeypatch.setattr(workers, "THREADS", 0)
    results += await one_step()
    assert not jobs
    assert len({result.gradients.tobytes() for result in results}) == 1
    if compression == "none":
        assert_mean(results[0], GRADIENTS, [1, 2, 4])


async def test_a_nan_that_a_thread_finds_is_blamed_on_its_sender(group):
    _, a, b = await group("ab")
    spoilt = GRADIENTS[1].copy()
    spoilt[STREAMED] = np.nan
    results = await step([a, b], [GRADIENTS[0], spoilt])
    assert [result.included for result in results] == [True, False]
    assert_mean(results[1], GRADIENTS[:1])


async def test_the_loop_goes_on_during_a_sum_and_drops_one_that_outlasts_its_attempt(
    coordinator, join, monkeypatch
):
    held, released, add = [], threading.Event(), Summation.add

    def add_first_one_late(summation, copies, stop):
        if not held:
            held.append(summation)
            assert released.wait(WAIT_SECONDS)
        add(summation, copies, stop)

    monkeypatch.setattr(Summation, "add", add_first_one_late)
    hub = coordinator()
    a, b = [await join(hub.url, name, listen=None) for name in "ab"]
    staying, leaving = begin(a, GRADIENTS[0]), begin(b, GRADIENTS[1])
    await until_async(lambda: held)
    leaving.cancel()
    await b.close()
    result = await staying
    released.set()
    await until_async(lambda: held[0].done)
    assert_mean(result, GRADIENTS[:1])
    assert_mean(await a.aggregate(GRADIENTS[2]), GRADIENTS[2:])


def test_work_stays_on_the_loop_while_all_cores_are_busy(monkeypatch):
    assert workers._runnable() >= 1
    monkeypatch.setattr(workers, "_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(workers, "_CORES", 4)
    for runnable, handed_over in ((5, False), (1, True), (4, False)):
        monkeypatch.setattr(workers, "_runnable", lambda runnable=runnable: runnable)
        assert [workers.is_large(2**30) for _ in range(20)][-1] == handed_over


async def test_idle_threads_end_and_come_back(monkeypatch):
    monkeypatch.setattr(workers, "_IDLE_SECONDS", 0.001)
    monkeypatch.setattr(workers, "_pool", workers._Pool())
    for _ in range(2):
        thread = await workers.offload(workers.LARGE_BYTES, threading.current_thread)
        assert thread is not threading.current_thread()
        await until_async(lambda thread=thread: not thread.is_alive())


async def test_work_is_done_in_place_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(workers, "_pool", workers._Pool())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert await workers.offload(workers.LARGE_BYTES, threading.get_ident) == threading.get_ident()
