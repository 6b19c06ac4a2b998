"""Waiting for something to become true, instead of sleeping and hoping."""

import asyncio
import os
import time

WAIT_SECONDS = float(os.environ.get("TEST_WAIT_SECONDS", "60"))
"""Only a failing test waits this long."""


def until(condition):
    """Poll `condition()` until it is truthy, and return that value."""
    deadline = time.monotonic() + WAIT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


async def until_async(condition):
    """As `until`, letting the event loop run."""
    async with asyncio.timeout(WAIT_SECONDS):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value
