"""A peer's end of the shard streams. They carry raw bytes, whose length the layout gives."""

import asyncio
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from functools import partial
from http import HTTPStatus

import aiohttp
import numpy as np

from gradnet.errors import OutOfStepError, ProtocolError
from gradnet.protocol.history import Delivery
from gradnet.protocol.messages import Commit, Plan, Snapshot, Welcome
from gradnet.protocol.wire import MAX_MESSAGE_BYTES, Decoder
from gradnet.tensors.buffers import Buffers, on_disk
from gradnet.tensors.checksum import Checksum
from gradnet.tensors.layout import BLOCK, Bytes
from gradnet.tensors.packing import Packed
from gradnet.transport import routes
from gradnet.transport.client import expect_success
from gradnet.transport.loop import cancel

_WRITE_BYTES = 256 * 1024


class Streams:
    """The methods raise `NETWORK_ERRORS`, or `ProtocolError` if the answer makes no sense."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.bytes_sent = 0
        self.bytes_received = 0
        self._session = session
        self._url = url
        self._buffers = Buffers()
        self._headers: dict[str, str] = {}
        self._limit = aiohttp.ClientTimeout()

    def use(self, welcome: Welcome) -> None:
        """Speak for this membership from now on."""
        self._headers = {routes.LINK_HEADER: welcome.link}
        # For the streams that no step waits for, which therefore have to time themselves out.
        silence = welcome.heartbeat_timeout
        self._limit = aiohttp.ClientTimeout(sock_connect=silence, sock_read=silence)

    async def exchange(self, plan: Plan, gradient: Packed) -> tuple[int, Bytes]:
        """Upload `gradient` while downloading the provisional result: its checksum and bytes."""
        download = asyncio.create_task(self._download(plan))
        upload = asyncio.create_task(self._upload(plan, gradient))
        try:
            return (await asyncio.gather(download, upload))[0]
        finally:
            await cancel(download, upload)

    async def fetch(self, steps: range, crowded: Callable[[], bool]) -> AsyncGenerator[Delivery]:
        """Committed results, in order: all, or as many as are still held.

        Those that come while `crowded()` are kept on disk.
        """
        first = steps[0]
        url = self._url + routes.RESULTS.format(first=first, last=steps[-1])
        async with self._session.get(url, headers=self._headers, timeout=self._limit) as response:
            if response.status == HTTPStatus.GONE:
                raise OutOfStepError(
                    f"this peer fell too far behind: the result of step {first} is gone. Pass "
                    "state= to connect, or raise the coordinator's retain_bytes and retain_steps"
                )
            await expect_success(response)
            decoder, content = Decoder(), response.content
            while length := int.from_bytes(await content.readexactly(4)):
                if length > MAX_MESSAGE_BYTES:
                    raise ProtocolError(f"malformed result: a commit of {length} bytes")
                commit = decoder.decode(await content.readexactly(length))
                if not isinstance(commit, Commit):
                    raise ProtocolError(f"{type(commit).__name__} is out of turn among results")
                flat = (on_disk if crowded() else self._buffers.take)(commit.nbytes)
                if await self._read(content, flat) != commit.checksum:
                    raise ProtocolError(f"the result of step {commit.step} was damaged on the way")
                yield Delivery(commit, flat)

    async def upload_state(self, transfer: int, packed: Bytes) -> None:
        url = self._url + routes.STATE.format(transfer=transfer)
        await self._post(url, len(packed), lambda start, stop: packed[start:stop].tobytes())

    async def download_state(self, snapshot: Snapshot) -> Bytes:
        url = self._url + routes.STATE.format(transfer=snapshot.transfer)
        packed = np.empty(snapshot.nbytes, np.uint8)
        async with self._session.get(url, headers=self._headers, timeout=self._limit) as response:
            await expect_success(response)
            if await self._read(response.content, packed) != snapshot.checksum:
                raise ProtocolError("the state was damaged on the way")
        return packed

    async def _upload(self, plan: Plan, gradient: Packed) -> None:
        url = self._url + routes.CONTRIBUTION.format(step=plan.step, attempt=plan.attempt)
        await self._post(url, plan.layout.nbytes, partial(gradient.read, plan.layout))

    async def _post(self, url: str, size: int, read: Callable[[int, int], bytes]) -> None:
        async def body() -> AsyncIterator[bytes]:
            # Each piece is a copy, so no socket ever holds on to the caller's arrays.
            for start in range(0, size, _WRITE_BYTES):
                piece = read(start, min(start + _WRITE_BYTES, size))
                self.bytes_sent += len(piece)
                yield piece

        headers = {**self._headers, "Content-Length": str(size)}
        async with self._session.post(url, data=body(), headers=headers) as response:
            await expect_success(response)

    async def _download(self, plan: Plan) -> tuple[int, Bytes]:
        url = self._url + routes.PROVISIONAL.format(step=plan.step, attempt=plan.attempt)
        async with self._session.get(url, headers=self._headers) as response:
            await expect_success(response)
            flat = self._buffers.take(plan.layout.nbytes)
            try:
                return await self._read(response.content, flat), flat
            except BaseException as error:
                # The next attempt needs this memory, and aiohttp's errors end up in cycles.
                traceback.clear_frames(error.__traceback__)
                del flat
                raise

    async def _read(self, content: aiohttp.StreamReader, flat: Bytes) -> int:
        """Fill `flat`, and return its checksum."""
        size, checksum = len(flat), Checksum()
        view, filled, summed = flat.data, 0, 0
        while filled < size:
            piece = await content.read(min(size - filled, routes.READ_BUFFER_BYTES))
            if not piece:
                raise ProtocolError(f"the stream ended after {filled} of {size} bytes")
            view[filled : filled + len(piece)] = piece
            filled += len(piece)
            self.bytes_received += len(piece)
            whole = filled if filled == size else filled - filled % BLOCK
            checksum.add(flat, summed, whole)  # While the bytes are still in the cache.
            summed = whole
        return checksum.value
