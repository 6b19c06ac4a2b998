"""An address is tried before it is trusted, and a node serves none but the run's members."""

import asyncio
import contextlib
import re

import pytest

from tests.sharded.site import GRADIENTS
from tests.support.raw import EXCHANGE, TAKE_STATE, header
from tests.support.waiting import until_async

TOKEN = "a-secret-of-this-run"
UPGRADE = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: gradnet-stream\r\n"
ANSWERS = {
    "silence": b"",
    "another protocol": b"SSH-2.0-x\r\n" * 1000,
    "a web server": b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n",
    "no proof": UPGRADE + b"\r\n",
    "a wrong proof": UPGRADE + b"Gradnet-Proof: " + b"0" * 32 + b"\r\n\r\n",
    "a proof that is no text": UPGRADE + b"Gradnet-Proof: \xff\xfe\r\n\r\n",
}


@contextlib.asynccontextmanager
async def stranger(answer):
    """The address of a server that gives `answer` to everyone, and all that it was sent."""
    heard = bytearray()

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            writer.write(answer)
            while data := await reader.read(2**16):
                heard.extend(data)

    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heard


@contextlib.asynccontextmanager
async def request(node, path="/v1/stream", **headers):
    """The status of a request for a stream, and the connection."""
    host, port = node.listen_url.removeprefix("http://").split(":")
    reader, writer = await asyncio.open_connection(host, port)
    headers = {"Host": host, "Connection": "Upgrade", "Upgrade": "gradnet-stream", **headers}
    lines = [f"GET {path} HTTP/1.1", *(f"{k.replace('_', '-')}: {v}" for k, v in headers.items())]
    with contextlib.closing(writer):
        writer.write("\r\n".join([*lines, "", ""]).encode())
        yield int((await reader.readuntil(b"\r\n\r\n")).split()[1]), reader, writer


async def status_of(node, *path, **headers):
    async with request(node, *path, **headers) as (status, _, _):
        return status


def tickets(relay):
    """Those that have passed it, in the order in which their bearers joined."""
    return sorted(set(re.findall(r"Gradnet-Ticket: (\S+)", b" ".join(relay.requests).decode())))


async def is_hung_up_on(reader):
    with contextlib.suppress(ConnectionResetError):
        return not await reader.read()
    return True


@pytest.fixture
def guarded(site):
    """After a step: the site, a reducer of that home, and the tickets of `a` and `b` for it."""

    async def start(home, **settings):
        made = await site(token=TOKEN, **settings)
        await made.join("ab", listen=None)
        wired = await made.wired(getattr(made, home), "r")
        await made.step()
        assert not any(TOKEN.encode() in head for head in wired.front.requests)
        return made, wired.node, tickets(wired.front)

    return start


async def test_a_reducer_that_one_contributor_cannot_reach_is_used_only_without_it(site):
    site = await site()
    a, *others = await site.join("abc", listen=None)
    wired = await site.wired(site.reducer, "r")
    wired.front.refused.append(rb"Ticket: 1-")
    await site.step()
    assert (site.shares(), site.unreachable()["r"]["by"]) == ({"coordinator": 1}, ["a"])
    await a.close()
    await site.step(others)
    assert (site.shares(), site.unreachable()) == ({"r": 1}, {})


@pytest.mark.parametrize("answer", ANSWERS)
async def test_a_stranger_at_the_address_gets_no_share_no_token_and_no_gradient(site, answer):
    site = await site(token=TOKEN, heartbeat_timeout=1.5 if answer == "silence" else 5)
    async with stranger(ANSWERS[answer]) as (address, heard):
        await site.join("ab", listen=None)
        await site.reducer("r", advertise=address)
        await site.step()
        await until_async(lambda: heard or answer != "silence")
    assert site.shares() == {"coordinator": 1}
    assert site.unreachable()["r"]["reason"].startswith((address, "its port doesn't answer"))
    assert not re.search(rb"(?i)authorization|gradnet-link|" + TOKEN.encode(), heard)
    assert not re.sub(rb"(?s)GET /v1/stream .*?\r\n\r\n", b"", heard)


@pytest.mark.parametrize("other", ["a member", "the coordinator"])
async def test_another_node_at_the_address_is_not_taken_for_the_reducer(site, other):
    site = await site(token=TOKEN)
    a, _ = await site.join("ab")
    url = a.listen_url if other == "a member" else site.hub.url
    await site.reducer("r", advertise=url.removeprefix("http://"))
    await site.step()
    assert site.detours() == {("a", "r"): "reversed", ("b", "r"): "reversed"}


@pytest.mark.parametrize("address", ["localhost:0", "0.0.0.0:0"])
async def test_an_advertised_address_may_leave_out_the_port_and_the_host(site, address):
    site = await site()
    await site.join("ab", advertise=address)
    await site.step()
    assert site.shares().keys() == {"a", "b"}


@pytest.mark.parametrize("home", ["peer", "reducer"])
async def test_only_a_genuine_ticket_opens_a_stream(guarded, home):
    site, node, (of_a, of_b) = await guarded(home)
    assert await status_of(node, Gradnet_Ticket=of_a) == 101
    assert await status_of(node, Gradnet_Ticket=of_a, Upgrade="h2c") == 426
    assert await status_of(node) == 403
    assert await status_of(node, Authorization=f"Bearer {TOKEN}") == 403
    for forged in (of_b[:2] + of_a[2:], "99" + of_a[1:], of_a[:-1], "1-", "é-1", "9" * 4000):
        assert await status_of(node, Gradnet_Ticket=forged) == 403
    assert await status_of(node, "/stats", Gradnet_Ticket=of_a) == 401
    await site.step()


@pytest.mark.parametrize("home", ["peer", "reducer"])
async def test_a_former_member_loses_its_streams_and_its_ticket(guarded, home):
    site, node, (of_a, of_b) = await guarded(home)
    async with request(node, Gradnet_Ticket=of_a) as (status, reader, _):
        await site.peers[0].close()
        assert status == 101
        assert await is_hung_up_on(reader)
    assert await status_of(node, Gradnet_Ticket=of_a) == 403
    assert await status_of(node, Gradnet_Ticket=of_b) == 101


async def test_a_request_for_an_attempt_that_never_comes_ends_with_the_node(guarded):
    site, node, (of_a, _) = await guarded("reducer", timeout="1h", heartbeat_timeout="1h")
    tasks = asyncio.all_tasks()
    async with request(node, Gradnet_Ticket=of_a) as (_, reader, writer):
        writer.write(header(EXCHANGE, 99, 1))
        await site.step()
        await node.close()
        assert await is_hung_up_on(reader)
    await until_async(lambda: asyncio.all_tasks() <= tasks)


async def test_a_state_is_served_to_none_but_its_joiner(guarded):
    _, node, (of_a, _) = await guarded("peer")
    async with request(node, Gradnet_Ticket=of_a) as (_, reader, writer):
        writer.write(header(TAKE_STATE, 1))
        assert await is_hung_up_on(reader)


async def test_a_member_that_is_not_contributing_cannot_feed_an_attempt(guarded):
    site, node, (of_a, _) = await guarded("peer")
    a, b, r = site.peers
    async with a.away(), request(node, Gradnet_Ticket=of_a) as (_, reader, writer):
        writer.write(header(EXCHANGE, 2, 1) + GRADIENTS[3][:1000].tobytes())
        await site.step([b, r])
        assert await is_hung_up_on(reader)
    assert site.hub.stats()["retries"] == 0
