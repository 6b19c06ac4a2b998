"""Closing an acceptor while connections arrive."""

import asyncio
import contextlib
import socket
import ssl

import pytest

from gradnet.settings.limits import ConnectionLimits
from gradnet.transport import loop
from gradnet.transport.acceptor import Acceptor

on_both_loops = pytest.mark.parametrize("run", [asyncio.run, loop.run], ids=["asyncio", "gradnet"])
at_every_turn = pytest.mark.parametrize("turns", range(7))


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        yield sock


@pytest.fixture
def caller(listener):
    with socket.create_connection(listener.getsockname(), timeout=10) as sock:
        yield sock


class Handler(asyncio.Protocol):
    def __init__(self):
        self.accepted, self.ended = asyncio.Event(), asyncio.Event()

    def take(self):
        self.accepted.set()
        return self

    def connection_lost(self, error):
        self.ended.set()


async def accept_and_close(listener, turns, tls=None, allow_clear=False):
    handler = Handler()
    acceptor = Acceptor(
        listener, handler.take, tls, ConnectionLimits(handshake_timeout="1h"), allow_clear
    )
    while not handler.accepted.is_set():
        await asyncio.sleep(0)
    for _ in range(turns):
        await asyncio.sleep(0)
    async with asyncio.timeout(10):
        await acceptor.close()
    return handler


@on_both_loops
@at_every_turn
@pytest.mark.parametrize("behind_another", [False, True])
def test_a_caller_that_comes_as_it_closes_is_not_left_hanging(listener, run, turns, behind_another):
    """Else a peer would wait there for an answer, and miss the next coordinator's first step."""

    async def main():
        acceptor = Acceptor(listener, asyncio.Protocol, None, ConnectionLimits())
        await asyncio.sleep(0)
        with socket.create_connection(listener.getsockname(), 10) as first, socket.socket() as last:
            last.settimeout(10)
            for _ in range(turns):
                await asyncio.sleep(0)
            if behind_another:  # Timers run last in a turn, so it calls just after `close` begins.
                asyncio.get_running_loop().call_later(0, last.connect, listener.getsockname())
                await asyncio.sleep(0)
            await acceptor.close()
            listener.close()
            with contextlib.suppress(ConnectionResetError):
                assert (last if behind_another else first).recv(1) == b""

    run(main())


@on_both_loops
@at_every_turn
def test_a_handler_hears_that_its_connection_has_ended(listener, caller, run, turns):
    """Else it would go on to answer a request, on a transport that is closed."""

    async def main():
        handler = await accept_and_close(listener, turns)
        return await asyncio.wait_for(handler.ended.wait(), 10)

    assert run(main())


@on_both_loops
@at_every_turn
@pytest.mark.parametrize("allow_clear", [False, True])
def test_closing_does_not_wait_for_a_tls_handshake(listener, caller, run, turns, allow_clear):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    run(accept_and_close(listener, turns, lambda: context, allow_clear))
    assert caller.recv(1) == b""
