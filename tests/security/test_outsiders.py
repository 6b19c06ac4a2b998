"""Callers that are no members take nothing from those that are."""

import aiohttp
import numpy as np

import gradnet
from tests.support.group import STREAMED


async def status_of(session, url, **headers):
    async with session.get(f"{url}/stats", headers=headers) as reply:
        return reply.status


async def test_monitors_take_none_of_the_members_connections(coordinator):
    hub = coordinator(token="run", monitor_token="watch", max_connections=2)
    sessions = [aiohttp.ClientSession() for _ in range(4)]
    for session in sessions:
        assert await status_of(session, hub.url, Authorization="Bearer watch") == 200
    async with gradnet.connect_async(hub.url, token="run") as peer:
        assert (await peer.aggregate(np.ones(STREAMED, np.float32))).included
    for session in sessions:
        await session.close()


async def test_a_forwarded_request_needs_a_token_or_insecure(coordinator):
    async with aiohttp.ClientSession() as session:
        for insecure, status in ((False, 403), (True, 200)):
            url = coordinator(insecure=insecure).url
            assert await status_of(session, url, **{"X-Forwarded-For": "192.0.2.1"}) == status


async def test_too_many_or_too_long_headers_are_refused(coordinator):
    url = coordinator().url
    async with aiohttp.ClientSession() as session:
        assert await status_of(session, url, Long="x" * 4000) == 200
        assert await status_of(session, url, Long="x" * 5000) == 400
        assert await status_of(session, url, **{f"H{n}": "x" for n in range(50)}) == 400
