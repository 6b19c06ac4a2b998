"""The overlapping tries with which a peer dials again."""

import asyncio

import pytest

from gradnet.transport.loop import staggered


class Tries:
    """Each try waits for a future, which the test settles."""

    def __init__(self, every=0.001):
        self.started, self.returned = asyncio.Queue(), []
        self.outcome = asyncio.create_task(staggered(self._start, every))

    async def take(self, count):
        return [await self.started.get() for _ in range(count)]

    async def _start(self):
        self.started.put_nowait(future := asyncio.get_running_loop().create_future())
        self.returned.append(value := await future)
        return value


@pytest.mark.parametrize("winner", range(3))
async def test_any_try_may_win_and_the_others_are_cancelled(winner):
    tries = Tries()
    futures = await tries.take(3)
    futures.pop(winner).set_result("open")
    assert await tries.outcome == "open"
    assert [future.cancelled() for future in futures] == [True, True]


async def test_of_tries_that_are_answered_at_once_only_one_returns():
    tries = Tries()
    a, b, c = await tries.take(3)
    b.set_result("b")
    a.set_exception(ConnectionResetError())
    c.set_result("c")
    assert (await tries.outcome, tries.returned) == ("b", ["b"])


async def test_a_slow_try_outlives_later_ones_that_are_refused():
    tries = Tries()
    (slow,) = await tries.take(1)
    for _ in range(3):
        (await tries.started.get()).set_exception(ConnectionRefusedError())
    await tries.take(1)
    slow.set_result("open")
    assert await tries.outcome == "open"


async def test_the_error_of_the_first_try_ends_them_all():
    tries = Tries()
    first, second = await tries.take(2)
    first.set_exception(ConnectionResetError())
    with pytest.raises(ConnectionResetError):
        await tries.outcome
    assert second.cancelled()


async def test_cancelling_leaves_nothing_running():
    tasks = asyncio.all_tasks()
    tries = Tries()
    await tries.take(2)
    tries.outcome.cancel()
    with pytest.raises(asyncio.CancelledError):
        await tries.outcome
    assert asyncio.all_tasks() <= tasks


async def test_without_an_interval_there_is_one_try():
    tries = Tries(every=None)
    (only,) = await tries.take(1)
    only.set_result("open")
    assert await tries.outcome == "open"
    assert tries.started.empty()
