"""Relays that flip seeded bits, wherever in their connections those happen to fall."""

import asyncio
import collections
import contextlib
import random
from urllib.parse import urlsplit

from gradnet.settings.values import Address
from gradnet.transport.user_folder import listening_at
from tests.support.relay import names_of, request_in

_CHANCE = 0.1
_FRAMING_BYTES = 48
"""Half of the flips fall so near the start of a piece, where heads, headers and lengths are."""


class Flipper:
    """Flips bits in the pieces that pass any of its relays, in either direction.

    In each round every kind of traffic has at most one flip. Otherwise heartbeats and bulk bytes
    would take nearly all, and a transfer that is damaged in each of its tries rightly fails.
    Use it with `async with`.
    """

    def __init__(self, seed):
        self.flips = collections.Counter()
        """By kind of traffic."""
        self._random = random.Random(seed)
        self._hit = set()
        self._resources = contextlib.AsyncExitStack()
        self._tasks = set()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        await self._resources.aclose()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def next_round(self):
        self._hit.clear()

    async def relay(self, target, upgrades=True):
        """The address of a relay to the URL that `target()` gives."""

        async def serve(reader, writer):
            self._tasks.add(asyncio.current_task())
            with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
                url, kinds = urlsplit(target()), ["encrypted", "encrypted"]
                far_reader, far_writer = await asyncio.open_connection(url.hostname, url.port)
                pumps = [
                    asyncio.create_task(self._pump(reader, far_writer, kinds, 0, upgrades)),
                    asyncio.create_task(self._pump(far_reader, writer, kinds, 1, True)),
                ]
                try:
                    await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    far_writer.close()
                    for pump in pumps:
                        pump.cancel()

        server = await asyncio.start_server(serve, "127.0.0.1", 0)
        self._resources.callback(server.close)
        address = Address(*server.sockets[0].getsockname())
        self._resources.enter_context(listening_at(address))  # Else peers would insist on TLS.
        return str(address)

    async def _pump(self, reader, writer, kinds, direction, upgrades):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                if not direction and (names := names_of(request_in(data))):
                    kinds[:] = names
                if not upgrades and b"Upgrade: gradnet-stream" in data:
                    return
                handshake = data.startswith((b"GET ", b"HTTP/"))
                writer.write(self._spoilt(data, "handshake" if handshake else kinds[direction]))
                await writer.drain()

    def _spoilt(self, data, kind):
        if kind in self._hit or self._random.random() > _CHANCE:
            return data
        self._hit.add(kind)
        self.flips[kind] += 1
        reach = self._random.choice([len(data), min(len(data), _FRAMING_BYTES)])
        spoilt = bytearray(data)
        spoilt[self._random.randrange(reach)] ^= 1 << self._random.randrange(8)
        return spoilt
