"""The result of one share of an attempt, built shard by shard."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradnet.protocol.actions import Reduce
from gradnet.protocol.events import NoMemory, NonFinite, Reduced
from gradnet.protocol.traffic import Assign
from gradnet.tensors.buffers import Buffers
from gradnet.tensors.codecs import Codec, noise_for
from gradnet.tensors.framing import Piece
from gradnet.tensors.layout import Array, Bytes
from gradnet.tensors.norms import BlockNorms
from gradnet.tensors.packing import Packed
from gradnet.tensors.rules import NonFiniteError, combine


class Summation:
    def __init__(self, order: Assign, buffers: Buffers | None = None) -> None:
        self._order = order
        self._framing = framing = order.framing
        self._origin = framing.offsets[order.share.start]
        self.wire = (buffers or Buffers()).take(framing.size(order.share.blocks))
        """The share's result, as it travels."""
        self.done = order.share.start
        """The first block that isn't final."""
        self._norms = BlockNorms(order.layout)
        self._checksum = 0
        self._noise = noise_for(order.step) if framing.lossy else None

    def add(self, copies: Sequence[Bytes], stop: int) -> None:
        """Reduce the blocks up to `stop` from every contributor's copy. Raises `NonFiniteError`."""
        framing, blocks, rule = self._framing, range(self.done, stop), self._order.rule
        start = framing.offsets[self.done]
        for piece in framing.pieces(blocks):
            parts = [piece.data(copy, start) for copy in copies]
            out = piece.data(self.wire, self._origin)
            if piece.codec:
                values = self._recode(piece, piece.codec, parts, out)
            else:
                values = out.reshape(-1).view(piece.dtype)
                vectors = [part.reshape(-1).view(piece.dtype) for part in parts]
                combine((rule.beside if piece.beside else None) or rule, vectors, values)
            self._norms.add(values.reshape(-1).view(np.uint8), piece.start)
        self._checksum += framing.checksum(self.wire, blocks, self._origin)
        self.done = stop

    def result(self) -> Reduced:
        return Reduced(self.wire, self._checksum % 2**64, self._norms.result())

    def _recode(self, piece: Piece, codec: Codec, parts: list[Bytes], out: Bytes) -> Array:
        """Returns the values that peers will find in `out`: the clip bound must hold on those."""
        total, decoded = piece.scratch(), [piece.scratch() for _ in parts]
        with np.errstate(all="ignore"):
            for part, room in zip(parts, decoded, strict=True):
                codec.decode(part, room)
            combine(self._order.rule, [room.reshape(-1) for room in decoded], total.reshape(-1))
            codec.encode(total, out, self._noise)
        delivered = total if total.dtype == piece.dtype else np.empty(total.shape, piece.dtype)
        piece.decode(out, delivered)
        if not np.isfinite(delivered).all():
            raise NonFiniteError([])
        return delivered


def failure_of(order: Assign, error: NonFiniteError | MemoryError) -> NonFinite | NoMemory:
    if isinstance(error, MemoryError):
        return NoMemory()
    return NonFinite([order.contributors[position] for position in error.positions])


def reduce_inline(order: Reduce) -> Reduced | NonFinite | NoMemory:
    """Reduce contributions that came in control messages, as one shard."""
    layout, assignment, copies = order.layout, order.assignment, []
    for contribution in order.contributions.values():
        copy = np.frombuffer(contribution.data or b"", np.uint8)
        if contribution.layout != layout:
            packed = Packed(contribution.layout, contribution.layout.views(copy))
            copy = np.frombuffer(packed.read(layout, 0, layout.nbytes), np.uint8)
        copies.append(copy)
    try:
        summation = Summation(assignment)
        summation.add(copies, order.share.stop)
    except (NonFiniteError, MemoryError) as error:
        return failure_of(assignment, error)
    return replace(summation.result(), payload=summation.wire.tobytes())
