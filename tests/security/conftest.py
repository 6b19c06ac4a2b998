import asyncio
import logging

import pytest

from gradnet.transport.loop import new_event_loop
from tests.security.authority import Authority
from tests.security.wire import Network
from tests.sharded.conftest import site  # noqa: F401

LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": new_event_loop}


def pytest_asyncio_loop_factories(config, item):
    """A test that asks for `either_loop` runs once on each."""
    return LOOPS if "either_loop" in item.fixturenames else {"asyncio": LOOPS["asyncio"]}


@pytest.fixture
async def either_loop(monkeypatch):
    """Hosted coordinators use the same kind of loop as the test."""
    if isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop):
        monkeypatch.setattr("gradnet.peer.thread.new_event_loop", asyncio.new_event_loop)


@pytest.fixture(autouse=True)
def _no_internal_error(caplog):
    """asyncio and aiohttp only log an exception in a callback or a handler."""
    caplog.set_level(logging.DEBUG)
    yield
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "ca")


@pytest.fixture
def pinned(site):  # noqa: F811
    """`await pinned(**settings)` gives a site with a token and a generated certificate."""

    async def start(**settings):
        made = await site(**{"token": "a-secret-of-this-run", "tls_self_signed": True} | settings)
        made.options["tls_fingerprint"] = made.hub.server.tls.fingerprint
        return made

    return start


@pytest.fixture
def network(tmp_path, stopped_later):
    return Network(tmp_path, stopped_later)


@pytest.fixture
def become(tmp_path, monkeypatch):
    """`become("ann")` gives this process and its children that user's folder from then on."""
    return lambda user: monkeypatch.setenv("GRADNET_HOME", str(tmp_path / user))
