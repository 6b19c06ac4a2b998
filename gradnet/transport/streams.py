"""A node's HTTP requests for bulk bytes, whose length it always knows beforehand."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from http import HTTPStatus

import aiohttp
import numpy as np

from gradnet.errors import OutOfStepError, ProtocolError
from gradnet.limits import CEILING
from gradnet.protocol.history import Delivery
from gradnet.protocol.messages import Commit, Plan, Snapshot, Welcome
from gradnet.protocol.wire import Decoder
from gradnet.tensors.buffers import Buffers, on_disk
from gradnet.tensors.checksum import checksum_of
from gradnet.tensors.layout import Bytes
from gradnet.transport import routes
from gradnet.transport.bodies import Body, fill
from gradnet.transport.client import Client, RefusedError
from gradnet.transport.failures import NETWORK_ERRORS
from gradnet.transport.paths import Verified

STREAM_ERRORS = (*NETWORK_ERRORS, ProtocolError)
_WRITE_BYTES = 256 * 1024

Chunks = AsyncIterator[list[memoryview]]


class Streams:
    """The methods raise `STREAM_ERRORS`."""

    def __init__(self, client: Client) -> None:
        self.bytes_sent = 0
        self.bytes_received = 0
        self.buffers = Buffers()
        """For results."""
        self._client = client
        self._session = client.session
        self._url = client.config.coordinator
        self._link: dict[str, str] = {}
        self._limit = aiohttp.ClientTimeout()

    def use(self, welcome: Welcome) -> None:
        """Speak for this membership from now on."""
        self._link = {routes.LINK_HEADER: welcome.link}
        # For the streams that no step waits for, which therefore have to time themselves out.
        silence = welcome.heartbeat_timeout
        self._limit = aiohttp.ClientTimeout(sock_connect=silence, sock_read=silence)

    @contextlib.asynccontextmanager
    async def request(self, plan: Plan, nbytes: int) -> AsyncIterator["RequestPair"]:
        """The coordinator's share of an attempt, where no pipe gets through."""
        key = {"step": plan.step, "attempt": plan.attempt}
        url = self._url + routes.PROVISIONAL.format(**key)
        async with self._session.get(url, **self._client.options(self._link)) as response:
            yield RequestPair(self, routes.CONTRIBUTION.format(**key), nbytes, response.content)

    async def post(self, path: str, size: int, chunks: Chunks) -> None:
        async def body() -> AsyncIterator[bytes]:
            async for pieces in chunks:
                yield b"".join(pieces)  # A copy, so that no socket holds on to a caller's arrays.

        options = self._client.options({**self._link, "Content-Length": str(size)})
        async with self._session.post(self._url + path, data=body(), **options):
            pass

    async def fetch(self, steps: range, crowded: Callable[[], bool]) -> AsyncGenerator[Delivery]:
        """Committed results, in order: all, or as many as are still held.

        Those that come while `crowded()` are kept on disk.
        """
        first = steps[0]
        url = self._url + routes.RESULTS.format(first=first, last=steps[-1])
        try:
            options = self._client.options(self._link)
            response = await self._session.get(url, timeout=self._limit, **options)
        except RefusedError as error:
            if error.status != HTTPStatus.GONE:
                raise
            raise OutOfStepError(
                f"this peer fell too far behind: the result of step {first} is gone. Pass "
                "state= to connect, or raise the coordinator's retain_bytes and retain_steps"
            ) from None
        async with response:
            decoder, content = Decoder(), response.content
            while length := int.from_bytes(await content.readexactly(4)):
                if length > CEILING.max_message_bytes:
                    raise ProtocolError(f"malformed result: a commit of {length} bytes")
                commit = decoder.decode(await content.readexactly(length))
                if not isinstance(commit, Commit):
                    raise ProtocolError(f"{type(commit).__name__} is out of turn among results")
                wire = (on_disk if crowded() else self.buffers.take)(commit.nbytes)
                await fill(wire.data, Body(content), self.count_received)
                blocks = range(0) if commit.skipped else commit.framing.blocks
                if commit.framing.checksum(wire, blocks) != commit.checksum:
                    raise ProtocolError(f"the result of step {commit.step} was damaged on the way")
                yield Delivery(commit, wire)

    async def upload_state(self, transfer: int, packed: Bytes) -> None:
        async def chunks() -> Chunks:
            for start in range(0, len(packed), _WRITE_BYTES):
                piece = packed.data[start : start + _WRITE_BYTES]
                self.bytes_sent += len(piece)
                yield [piece]

        await self.post(routes.STATE.format(transfer=transfer), len(packed), chunks())

    async def download_state(self, snapshot: Snapshot, donor: Verified | None) -> Bytes:
        """From the coordinator's relay, unless there is a `donor`."""
        url, options = self._url, self._client.options(self._link)
        if donor:
            url, options = donor.url, {"headers": donor.headers, "ssl": donor.tls or True}
        url += routes.STATE.format(transfer=snapshot.transfer)
        try:
            packed = np.empty(snapshot.nbytes, np.uint8)
        except MemoryError:  # The size is only the donor's word, and another's may be true.
            raise ProtocolError(f"no memory for a state of {snapshot.nbytes} bytes") from None
        async with self._session.get(url, timeout=self._limit, **options) as response:
            await fill(packed.data, Body(response.content), self.count_received)
        if await asyncio.to_thread(checksum_of, packed) != snapshot.checksum:
            raise ProtocolError("the state was damaged on the way")
        return packed

    def count_received(self, nbytes: int) -> None:
        self.bytes_received += nbytes


class RequestPair(Body):
    """A share's stream as two requests, since proxies don't carry one both ways at once."""

    def __init__(self, streams: Streams, path: str, size: int, result: aiohttp.StreamReader):
        super().__init__(result)
        self._streams = streams
        self._path = path
        self._size = size

    async def send(self, chunks: Chunks) -> None:
        await self._streams.post(self._path, self._size, chunks)

    def let_go(self) -> None:
        """It sends copies."""
