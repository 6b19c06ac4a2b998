"""A long run with peers coming and going uses no more at its end than after its start."""

import asyncio
import gc

import psutil
import pytest

import gradnet
from tests.resilience.learners import Learner, Model, finish
from tests.support.waiting import until_async

STEPS = 10_000
SIZE = 1000
MIB = 2**20


def in_use(process):
    return process.memory_info().rss, process.num_fds(), process.num_threads()


async def visit(url, link, number):
    """Join, contribute, be cut off and return, and leave. Those behind `link` vanish instead."""
    model = Model(SIZE)
    async with gradnet.connect_async(link.url if number % 2 else url, state=model) as peer:
        guest = Learner(peer, model)
        for _ in range(2):
            while not (await guest.step()).included:
                pass
            link.unplug()
            link.plug_in()


@pytest.mark.timeout(600)
@pytest.mark.slow
async def test_memory_tasks_and_descriptors_stay_flat_over_10_000_steps(daemon, learner, relay):
    hub = daemon(retain_steps=100)
    link, processes = relay(hub.url), [psutil.Process(hub.pid), psutil.Process()]
    a = await learner(hub.url, "a", SIZE)
    await a.step()
    a.start(pause=0)

    async def measure_at(last):
        while a.peer.step < last:
            began = a.peer.step
            await visit(hub.url, link, began)
            await a.reaches(lambda began=began: a.peer.step > began + 100)
            a.contributors.clear()
        gc.collect()
        return [in_use(process) for process in processes], len(asyncio.all_tasks())

    early, tasks = await measure_at(STEPS // 4)
    late, _ = await measure_at(STEPS)
    await until_async(lambda: len(asyncio.all_tasks()) <= tasks)
    for process, (memory, descriptors, threads), after in zip(processes, early, late, strict=True):
        assert after[0] < memory + 4 * MIB  # One result kept per step would make 30.
        assert after[2] <= threads + 4  # The pool for work on the state fills up.
        await until_async(lambda p=process, limit=descriptors: p.num_fds() <= limit)
    await finish([a])
    assert hub.stats()["state_transfers"] > 10
