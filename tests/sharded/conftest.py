import contextlib
import logging

import pytest

from tests.sharded.site import Site


@pytest.fixture
async def site(stopped_later):  # It names `stopped_later` so that peers leave before servers stop.
    """`await site(**settings)` gives a `Site` that ends with the test."""
    async with contextlib.AsyncExitStack() as stack:
        yield lambda *hub, **settings: stack.enter_async_context(Site(*hub, **settings))


@pytest.fixture(autouse=True)
def _no_internal_error(caplog):
    """asyncio and aiohttp only log an exception in a callback or a handler."""
    caplog.set_level(logging.INFO, "gradnet")
    yield
    records = caplog.get_records("call")
    assert not [record for record in records if record.levelno >= logging.ERROR]
