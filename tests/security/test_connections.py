"""Connections that are too many, idle, slow or never read hold nobody up."""

import asyncio
import contextlib
import socket
import sys

import aiohttp
import psutil
import pytest

import gradnet
from tests.sharded.site import GRADIENTS
from tests.sharded.test_reachability import is_hung_up_on
from tests.support import http
from tests.support.group import STREAMED, begin
from tests.support.raw import RawPeer, contribute
from tests.support.waiting import until_async

pytestmark = pytest.mark.usefixtures("either_loop")

TOKEN = "a-secret-of-this-run"
UNFINISHED = b"GET /stats HTTP/1.1\r\nHost: localhost\r\n"
REQUEST = UNFINISHED + f"Authorization: Bearer {TOKEN}\r\n\r\n".encode()


@pytest.fixture
async def dial():
    """`await dial(url, data)` sends `data`, and gives a connection that lasts as the test does."""
    with contextlib.ExitStack() as stack:

        async def start(url, data=b"", **options):
            host, port = url.partition("://")[2].split(":")
            reader, writer = await asyncio.open_connection(host, port, **options)
            stack.callback(lambda: writer.transport.abort())  # A dropped writer would close.
            writer.write(data)
            return reader, writer

        yield start


@pytest.fixture(params=["plain", "tls"])
def guarded(request, site, pinned):
    return lambda **settings: (pinned if request.param == "tls" else site)(token=TOKEN, **settings)


async def test_a_connection_that_shows_no_token_in_time_is_closed_and_members_stay(guarded, dial):
    site = await guarded(handshake_timeout=1)
    a, _ = await site.join("ab", handshake_timeout=1)
    await site.step()
    options = {"ssl": http.trusting()} if site.hub.server.tls else {}
    readers = []
    for url in (site.hub.url, a.listen_url):
        readers += [(await dial(url))[0], (await dial(url, UNFINISHED, **options))[0]]
    slow, writer = await dial(site.hub.url, UNFINISHED + b"Slow: ", **options)
    ended = asyncio.gather(*map(is_hung_up_on, [slow, *readers]))
    while not (await asyncio.wait([ended], timeout=0.05))[0]:
        if not writer.is_closing():
            writer.write(b"x")
    assert all(ended.result())
    await site.step()
    assert (await site.stats_of(a))["reconnects"] == 0


async def test_idle_connections_displace_each_other_and_no_member(guarded, dial, monkeypatch):
    monkeypatch.setattr("gradnet.transport.acceptor.MAX_ANONYMOUS", 20)
    site = await guarded(handshake_timeout="1h", max_connections=10)
    await site.peer("a", listen=None)
    readers = [(await dial(site.hub.url))[0] for _ in range(60)]
    await site.peer("b", listen=None)
    await site.step()
    assert all(await asyncio.gather(*map(is_hung_up_on, readers[:40])))
    assert not readers[-1].at_eof()


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
async def test_idle_connections_that_use_up_the_descriptors_keep_nobody_out(site, daemon, dial):
    site = await site(hub := daemon(token=TOKEN, handshake_timeout="1h"))
    await site.peer("a", listen=None)
    psutil.Process(hub.pid).rlimit(psutil.RLIMIT_NOFILE, (96, 96))
    for _ in range(200):
        await dial(hub.url)
    await site.peer("b", listen=None)
    await site.step()
    assert "Traceback" not in hub.output


async def test_past_max_connections_the_refusal_names_it_until_there_is_room(guarded):
    site = await guarded(max_connections=2)
    a, _ = await site.join("ab", listen=None)
    with pytest.raises(gradnet.UnreachableError, match="max_connections of 2"):
        await site.peer("c", listen=None, connect_timeout=1)
    assert http.get(site.hub.url + "/healthz") == {"status": "ok"}
    await a.close()
    await site.peer("c", listen=None)


async def test_monitors_take_none_of_the_members_connections(site):
    site = await site(token=TOKEN, monitor_token="watch", max_connections=2)
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(4):  # Each session would keep its connection.
            session = await stack.enter_async_context(aiohttp.ClientSession(site.hub.url))
            async with session.get("/stats", headers={"Authorization": "Bearer watch"}) as reply:
                assert reply.status == 200
        await site.peer("a", listen=None)
        await site.step()


async def test_a_monitor_that_never_reads_holds_nobody_up(site):
    site = await site(token=TOKEN)
    await site.join("ab", listen=None)
    with socket.create_connection(site.hub.server.address) as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.setblocking(False)
        assert deaf.send(REQUEST * 5000)
        for _ in range(3):
            await site.step()


async def test_a_member_that_uploads_and_never_reads_holds_nobody_up(site):
    site = await site(timeout=1, min_peers=2)
    a = await site.peer("a", listen=None)
    async with RawPeer(site.hub.url) as deaf:
        await deaf.join("deaf")
        await deaf.send(contribute(STREAMED))
        waiting = begin(a, GRADIENTS[0])
        plan = await deaf.expect("Plan")
        await deaf.upload(plan, GRADIENTS[1].tobytes())
        await until_async(waiting.done)
        assert waiting.result().contributors == ["a", "deaf"]
