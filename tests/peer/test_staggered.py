"""The overlapping tries with which a peer dials again."""

import asyncio

import pytest

from gradnet.transport.loop import staggered


class Tries:
    """Each try waits for a future, which the test settles."""

    def __init__(self, every=0.001):
        self.started, self.discarded = asyncio.Queue(), []
        self.outcome = asyncio.create_task(staggered(self._start, every, self._discard))

    async def first(self, count):
        return [await self.started.get() for _ in range(count)]

    async def _start(self):
        self.started.put_nowait(future := asyncio.get_running_loop().create_future())
        return await future

    async def _discard(self, value):
        self.discarded.append(value)


@pytest.mark.parametrize("winner", range(3))
async def test_any_try_may_win_and_the_others_are_cancelled(winner):
    tries = Tries()
    futures = await tries.first(3)
    futures.pop(winner).set_result("open")
    assert await tries.outcome == "open"
    assert [future.cancelled() for future in futures] == [True, True]
    assert tries.discarded == []


async def test_of_tries_that_end_at_once_one_is_kept():
    tries = Tries()
    a, b, c = await tries.first(3)
    a.set_result("a")
    b.set_exception(ConnectionResetError())
    c.set_result("c")
    assert (await tries.outcome, tries.discarded) == ("a", ["c"])


async def test_an_error_does_not_wait_for_a_try_that_hangs():
    tries = Tries()
    hanging, refused = await tries.first(2)
    refused.set_exception(ConnectionRefusedError())
    with pytest.raises(ConnectionRefusedError):
        await tries.outcome
    assert hanging.cancelled()


async def test_cancelling_leaves_nothing_running_or_open():
    tries = Tries()
    hanging, opened = await tries.first(2)
    opened.set_result("open")
    tries.outcome.cancel()
    with pytest.raises(asyncio.CancelledError):
        await tries.outcome
    assert hanging.cancelled()
    assert tries.discarded == ["open"]


async def test_without_an_interval_there_is_one_try():
    tries = Tries(every=None)
    (only,) = await tries.first(1)
    only.set_result("open")
    assert await tries.outcome == "open"
    assert tries.started.empty()
