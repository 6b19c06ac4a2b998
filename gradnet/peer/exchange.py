"""A contributor's part in an attempt: each share up to its reducer, and its result down."""

import asyncio
import contextlib
import math
import traceback
from collections.abc import Callable

import numpy as np
from xxhash import xxh3_64

from gradnet.errors import LayoutError, ProtocolError
from gradnet.peer.early import EarlyGradient
from gradnet.peer.kept import KeptResults
from gradnet.peer.upload_pacer import UploadPacer
from gradnet.protocol.fields import Share
from gradnet.protocol.history import Delivery
from gradnet.protocol.messages import Plan
from gradnet.reducer.host import OwnStream
from gradnet.reducer.remote import RemoteReducer
from gradnet.tensors.buffers import BufferPool
from gradnet.tensors.feedback import Draft, Residual
from gradnet.tensors.framing import framing_of
from gradnet.tensors.layout import BLOCK, Bytes, Layout
from gradnet.tensors.packing import Packed
from gradnet.tensors.stripes import ShareFraming
from gradnet.transport.failures import cause_of
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.loop import together
from gradnet.transport.memory_stream import in_memory
from gradnet.transport.requests import Requests
from gradnet.transport.stream import CHECKSUM_BYTES, NOWHERE, STREAM_ERRORS, Chunks, Stream
from gradnet.transport.workers import MEMORY_SPEEDUP, is_large, offload

_CHUNK_BLOCKS = 32
_READ_BYTES = 2**20  # So that they are still in the cache when they are hashed and decoded.


ShareStream = Stream | OwnStream
"""One share's way to its reducer and back."""


class Exchanger:
    """Carries out a peer's plans, and keeps what compression carries over from step to step."""

    def __init__(self, requests: Requests, remote_reducer: RemoteReducer) -> None:
        self.residual = Residual()
        self.kept = KeptResults()
        self.in_memory = False
        """Whether the last exchange used no network, for this peer or any other."""
        self._clip_norm = math.inf
        self._copy_before_send = self._was_interrupted = False
        self._requests = requests
        self._remote_reducer = remote_reducer
        self._decoded = BufferPool()
        self._borrowing: set[ShareStream] = set()  # Streams that send from the caller's arrays.
        self._compressed: _Exchange | None = None  # Kept until its result is handed out.

    def prepare(self, may_time_out: bool, clip_norm: float) -> None:
        """Take the settings of the caller's next `aggregate`.

        A caller that times out in mid-upload may change its arrays. So copies are sent for it, and
        for one that has been interrupted in mid-upload before.
        """
        self._copy_before_send = may_time_out or self._was_interrupted
        self._clip_norm = clip_norm

    async def run(
        self, plan: Plan, gradient: Packed, on_break: Callable[[str, int], object]
    ) -> tuple[int, Bytes] | None:
        """The checksum and bytes of the provisional result, unless a share's stream breaks.

        The other streams then go on. If they were cut too, the wrong reducer might be blamed.
        """
        self._compressed = None
        self.kept.keep_only(range(plan.retained_from, plan.step))
        exchange = _Exchange(plan, gradient, self._requests, self._copy_before_send)
        if plan.keep:
            exchange.copy = self.kept.buffers.take(exchange.framing.nbytes)
        if exchange.framing.lossy:
            draft = self.residual.new_draft(exchange.framing, gradient, plan.coefficient)
            exchange.compress(draft, self._decoded.take(plan.layout.nbytes))
            self._compressed = exchange
        borrowing = not (self._copy_before_send or exchange.draft)

        async def exchange_share(share: Share) -> None:
            try:
                async with self._stream(plan, share) as stream:
                    if borrowing:
                        self._borrowing.add(stream)
                    try:
                        await exchange.transfer(share, stream)
                    finally:
                        self._borrowing.discard(stream)
            except STREAM_ERRORS as error:
                # The next attempt needs this memory, and aiohttp's errors end up in cycles.
                traceback.clear_frames(error.__traceback__)
                on_break(cause_of(error), share.node)

        try:
            await together(*map(exchange_share, plan.shares))
            if exchange.received != len(exchange.framing.blocks):
                return None
            checksum = exchange.checksum % 2**64
            self.in_memory = plan.one_machine and not exchange.used_network
            if exchange.copy is not None:
                self.kept.add(plan.step, checksum, exchange.copy)
            return checksum, exchange.result
        finally:
            exchange.close()

    def release_caller_memory(self) -> None:
        """The caller's arrays have been copied, and may change from now on."""
        self._was_interrupted |= bool(self._borrowing)
        for stream in self._borrowing:
            stream.release_caller_memory()

    def settle_residual(self, delivery: Delivery, included: bool) -> Bytes | None:
        """Update the residual for a result that is handed out. Returns it, if already decoded."""
        last, commit = self._compressed, delivery.commit
        if last and last.plan.step > commit.step:
            return None
        self._compressed = None
        if included and not commit.skipped and commit.framing.lossy:
            draft = last.draft if last and last.plan.attempt == commit.attempt else None
            if draft and draft.complete and last and last.framing.nbytes == commit.nbytes:
                scale = min(1.0, commit.scale, self._clip_norm / (commit.grad_norm or 1.0))
                result = np.frombuffer(delivery.payload, np.uint8)
                self.residual.settle(draft, result, scale, commit.phase)
            else:  # What was sent is unknown. Better to lose the residual than to count it twice.
                self.residual.clear()
        return last.decoded if last and last.result is delivery.payload else None

    def _stream(
        self, plan: Plan, share: Share
    ) -> contextlib.AbstractAsyncContextManager[ShareStream]:
        if own := self._remote_reducer.own_stream(plan, share.node):
            return contextlib.nullcontext(own)
        header = StreamHeader(HeaderKind.EXCHANGE, plan.step, plan.attempt)
        return self._requests.pool.request(share.node, header)


def _covers(layout: Layout, part: Layout) -> bool:
    try:
        return layout.union(part) == layout
    except LayoutError:
        return False


class _Exchange:
    """One attempt's uploads and downloads. `result` fills with the bytes as they travel."""

    def __init__(self, plan: Plan, gradient: Packed, requests: Requests, copy: bool) -> None:
        self.plan = plan
        self.framing = framing = framing_of(plan.layout, plan.compression)
        bounds = [0, *(bound for share in plan.shares for bound in (share.start, share.stop))]
        filled = all(share.blocks for share in plan.shares)
        if not filled or bounds[::2] != [*bounds[1::2], len(framing.blocks)]:
            raise ProtocolError("malformed Plan: its shares don't cover the gradient")
        if not _covers(plan.layout, gradient.layout):
            raise ProtocolError("malformed Plan: its layout doesn't fit the gradient")
        self.result = requests.buffers.take(framing.nbytes)
        self.decoded: Bytes | None = None
        self.copy: Bytes | None = None
        """If set, it fills with the same bytes as `result`, which the caller may change."""
        self.draft: Draft | None = None
        self.received = self.checksum = 0
        self.used_network = False
        self._parts = {s: ShareFraming(framing, s.blocks, plan.order) for s in plan.shares}
        self._pacer = UploadPacer({share: part.nbytes for share, part in self._parts.items()})
        self._gradient = gradient
        self._copy = copy
        self._requests = requests

    def compress(self, draft: Draft, decoded: Bytes) -> None:
        """Send the encoded `draft`, and decode the result into `decoded` as it arrives."""
        self.draft, self.decoded = draft, decoded

    def close(self) -> None:
        self._pacer.close()
        self.copy = None
        if not self.draft:  # Free the buffer even if a traceback keeps this object.
            del self.result

    async def transfer(self, share: Share, stream: ShareStream) -> None:
        remote = not isinstance(stream, OwnStream)
        if shared := in_memory(stream, share.node):
            shared.align()
        hashed = remote and not shared  # Only a network can damage bytes.
        self.used_network |= hashed
        upload = stream.send(self._chunks(share, remote, hashed))
        await together(upload, self._download(share, stream, remote, hashed))

    async def _chunks(self, share: Share, remote: bool, hashed: bool) -> Chunks:
        """The share's bytes. If they are `hashed`, their checksum follows."""
        framing, part, progress = self.framing, self._parts[share], self._pacer.shares[share]
        sent, checksum = 0, xxh3_64()
        for run in part.runs:
            at, encoded = framing.offsets[run.start], run.start
            while at < framing.offsets[run.stop]:
                most = framing.offsets[min(framing.blocks_in(at) + _CHUNK_BLOCKS, run.stop)]
                stop = min(most, at - sent + await self._pacer.allowance(progress, sent))
                assert stop > at  # No checksum would notice bytes sent twice through memory.
                blocks = range(encoded, framing.blocks_in(stop - 1) + 1)
                encoded, sent = blocks.stop, sent + stop - at
                if isinstance(self._gradient, EarlyGradient):
                    await self._gradient.wait_for(self.plan.layout, *framing.flat_bounds(blocks))
                pieces = self._read(blocks, at, stop)
                if remote:
                    self._requests.count_sent(stop - at)
                if hashed:
                    for piece in pieces:
                        checksum.update(piece)
                    if sent == part.nbytes:
                        pieces.append(memoryview(checksum.digest()))
                yield pieces
                del pieces  # They may be the caller's memory.
                if (at := stop) == most:  # Else the window is full, and the pacer will yield.
                    await asyncio.sleep(0)

    def _read(self, new_blocks: range, start: int, stop: int) -> list[memoryview]:
        """The bytes that travel from `start` to `stop`. No earlier call had `new_blocks`."""
        if self.draft:
            self.draft.encode(new_blocks)
            return [self.draft.wire.data[start:stop]]
        if self._copy:
            return [memoryview(self._gradient.read(self.plan.layout, start, stop))]
        return self._gradient.views(self.plan.layout, start, stop)

    async def _download(
        self, share: Share, stream: ShareStream, remote: bool, hashed: bool
    ) -> None:
        """Unless the result is `hashed` here, the reducer's own checksum of it follows."""
        framing, part, progress = self.framing, self._parts[share], self._pacer.shares[share]
        spans = part.spans(0, part.nbytes)
        at, end = next(spans)
        downloaded, next_block, blocks = 0, framing.blocks_in(at), range(0)
        has_work = hashed or self.decoded is not None or self.copy is not None
        cost = BLOCK if framing.lossy else BLOCK // MEMORY_SPEEDUP  # For each block.

        def room() -> memoryview:
            return self.result.data[at : min(at + _READ_BYTES, end)]

        def on_bytes(count: int) -> memoryview:
            """Stops the reading if the new `blocks` are work for a thread."""
            nonlocal at, end, downloaded, next_block, blocks
            at, downloaded = at + count, downloaded + count
            if remote:
                self._requests.count_received(count)
            self._pacer.downloaded(progress, downloaded)
            blocks = range(next_block, framing.blocks_in(at))
            next_block = blocks.stop
            if at == end:
                at, end = next(spans, (end, end))
                next_block = framing.blocks_in(at)
            if blocks and has_work:
                if is_large(len(blocks) * cost):
                    return NOWHERE
                self.checksum += self._take_in(blocks, hashed)
            blocks = range(0)
            return room()

        while downloaded < part.nbytes:
            await stream.read_on(room(), on_bytes)
            if blocks:
                checksum = await offload(len(blocks) * cost, self._take_in, blocks, hashed)
                self.checksum += checksum
        if not hashed:
            theirs = await stream.read_exactly(CHECKSUM_BYTES)
            self.checksum += int.from_bytes(theirs)
        self.received += len(share.blocks)

    def _take_in(self, blocks: range, hashed: bool) -> int:
        """Decode and copy blocks of the result while they are in the cache. Returns their hash."""
        if self.decoded is not None:
            self.framing.decode(self.result, self.decoded, blocks)
        if self.copy is not None:
            span = slice(self.framing.offsets[blocks.start], self.framing.offsets[blocks.stop])
            self.copy[span] = self.result[span]
        return self.framing.checksum(self.result, blocks) if hashed else 0
