"""What a node asks for on its streams, besides a step's exchange: results, states and shares."""

import asyncio
from collections.abc import AsyncGenerator, Callable

import numpy as np

from gradnet.errors import OutOfStepError, ProtocolError
from gradnet.protocol.fields import COORDINATOR
from gradnet.protocol.history import Delivery
from gradnet.protocol.messages import Commit, Snapshot
from gradnet.protocol.wire import Decoder
from gradnet.settings.limits import CEILING
from gradnet.tensors.buffers import BufferPool, on_disk
from gradnet.tensors.layout import Bytes
from gradnet.tensors.state import checksum_of
from gradnet.transport.client import Client
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.stream import PIECE_BYTES, Chunks
from gradnet.transport.stream_pool import StreamPool


class Requests:
    """A node's requests, and the count of their bytes. The methods raise `STREAM_ERRORS`.

    No step's deadline covers a download, so one fails once it is silent for the pool's `timeout`.
    """

    def __init__(self, client: Client) -> None:
        self.bytes_sent = 0
        self.bytes_received = 0
        self.buffers = BufferPool()
        """Memory for results."""
        self.pool = StreamPool(client)

    async def fetch(self, steps: range, crowded: Callable[[], bool]) -> AsyncGenerator[Delivery]:
        """Committed results, in order: all, or as many as are still held.

        A result that arrives while `crowded()` is true is kept on disk, and not in memory.
        """
        request = StreamHeader(HeaderKind.RESULTS, steps[0], steps[-1])
        decoder, silence, commit = Decoder(), self.pool.timeout, None
        result, done = HeaderKind.RESULT, HeaderKind.DONE
        async with self.pool.request(COORDINATOR, request) as stream:
            while (answer := await stream.read_header(result, done, silence=silence)).kind != done:
                if answer.first > CEILING.max_message_bytes:
                    raise ProtocolError(f"malformed result: a commit of {answer.first} bytes")
                commit = decoder.unseal(await stream.read_exactly(answer.first, silence))
                if not isinstance(commit, Commit):
                    raise ProtocolError(f"{type(commit).__name__} is out of turn among results")
                wire = (on_disk if crowded() else self.buffers.take)(commit.nbytes)
                await stream.fill(wire.data, self.count_received, silence)
                blocks = range(0) if commit.skipped else commit.framing.blocks
                if commit.framing.checksum(wire, blocks) != commit.checksum:
                    raise ProtocolError(f"the result of step {commit.step} was damaged on the way")
                yield Delivery(commit, wire)
        if not commit:
            raise OutOfStepError(
                f"this peer fell too far behind: the result of step {steps[0]} is gone. Pass "
                "state= to connect, or raise the coordinator's retain_bytes and retain_steps"
            )

    async def upload_bytes(self, kind: HeaderKind, number: int, packed: Bytes) -> None:
        """Give the coordinator a state or a kept result."""

        async def chunks() -> Chunks:
            for start in range(0, len(packed), PIECE_BYTES):
                piece = packed.data[start : start + PIECE_BYTES]
                self.bytes_sent += len(piece)
                yield [piece]
                await asyncio.sleep(0)

        await self.upload(StreamHeader(kind, number, len(packed)), chunks())

    async def download_state(self, snapshot: Snapshot) -> Bytes:
        """Straight from the donor if the snapshot has a route, and else from the coordinator."""
        try:
            packed = np.empty(snapshot.nbytes, np.uint8)
        except MemoryError:  # This donor may have sent a wrong size, so let another be tried.
            raise ProtocolError(f"no memory for a state of {snapshot.nbytes} bytes") from None
        node, request = COORDINATOR, StreamHeader(HeaderKind.TAKE_STATE, snapshot.transfer)
        if route := snapshot.route:
            self.pool.add_routes(route)
            node = route.node
        async with self.pool.request(node, request) as stream:
            await stream.fill(packed.data, self.count_received, self.pool.timeout)
            if await asyncio.to_thread(checksum_of, packed) != snapshot.checksum:
                raise ProtocolError("the state was damaged on the way")
        return packed

    async def upload(self, header: StreamHeader, chunks: Chunks) -> None:
        async with self.pool.request(COORDINATOR, header) as stream:
            await stream.send(chunks)
            await stream.read_header(HeaderKind.DONE)

    def count_sent(self, nbytes: int) -> None:
        self.bytes_sent += nbytes

    def count_received(self, nbytes: int) -> None:
        self.bytes_received += nbytes
