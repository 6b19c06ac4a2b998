"""A commit goes to every member, so a copy must cost the same in a group of any size."""

import asyncio
from dataclasses import replace

import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer

from gradnet.errors import ProtocolError
from gradnet.protocol import messages as m
from gradnet.protocol.wire import Decoder, Encoder
from gradnet.transport.channel import Channel
from tests.protocol.test_wire import COMMIT, altered, decode

ROLLS = ["contributors", "bystanders", "instances"]


@pytest.mark.parametrize("roll", ROLLS)
def test_a_list_of_peers_travels_only_when_it_changes(roll):
    lists = [("ada", "bo"), ("ada", "bo"), ("ada",), (), (), ("ada",), ("ada",)]
    commits = [replace(COMMIT, **{roll: names}) for names in lists]
    messages = [*commits, m.Hello("a", commit=commits[-1])]
    encoded = list(map(Encoder().encode, messages))
    assert [at for at, data in enumerate(encoded) if b"ada" in data] == [0, 2, 5]
    assert list(map(Decoder().decode, encoded)) == messages


@pytest.mark.parametrize("roll", ROLLS)
def test_a_first_commit_that_leaves_out_a_list_of_peers_is_refused(roll):
    with pytest.raises(ProtocolError, match=f"malformed Commit: {roll}"):
        decode(altered(COMMIT, **{roll: None}))


async def test_commits_keep_their_place_among_messages_and_the_last_outlives_closing():
    first, second, last = (replace(COMMIT, step=step, data=bytes(50_000)) for step in (1, 2, 3))
    messages = [m.Heartbeat(), first, second, m.CaughtUpAck(), last]

    async def tell(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        channel = Channel(socket)
        assert all(map(channel.send, messages))
        await channel.close()
        return socket

    app = web.Application()
    app.router.add_get("/", tell)
    async with TestServer(app) as server, ClientSession() as session, asyncio.timeout(60):
        channel = Channel(await session.ws_connect(server.make_url("/")))
        received = [await channel.receive() for _ in range(len(messages) + 1)]
        await channel.close()
    assert received == [*messages, None]
