"""Where each block of a layout lies in the bytes that travel, compressed or not."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from gradnet.tensors.casts import convert
from gradnet.tensors.codecs import Codec, codec_for
from gradnet.tensors.layout import BLOCK, Array, Bytes, Layout, overlapping, wide

EXACT = "none"
_WIDEST_ITEM_BYTES = 8
CACHED_BLOCKS = 16
"""Work on this many blocks at a time stays within a core's cache."""


class Piece(NamedTuple):
    """Equally long rows of one dtype, each from its own block."""

    start: int
    """Its offset in the layout's flat bytes."""
    at: int
    """Its offset in the bytes that travel."""
    rows: int
    length: int
    """The values in a row."""
    size: int
    """The bytes of a row as it travels."""
    dtype: np.dtype[Any]
    non_gradient: bool
    codec: Codec | None

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.length * self.dtype.itemsize

    def values(self, flat: Bytes, origin: int = 0) -> Array:
        """Its rows in `flat`, whose first byte is byte `origin` of the flat form."""
        part = flat[self.start - origin : self.stop - origin]
        return part.view(self.dtype).reshape(self.rows, self.length)

    def data(self, wire: Bytes, origin: int = 0) -> Bytes:
        """Its rows in `wire`, whose first byte is byte `origin` of those that travel."""
        at = self.at - origin
        return wire[at : at + self.rows * self.size].reshape(self.rows, self.size)

    def scratch(self) -> Array:
        """An empty array for its values, in the dtype that codecs work in."""
        return np.empty((self.rows, self.length), wide(self.dtype))

    def decode(self, data: Bytes, out: Array) -> None:
        """Fill `out` from the bytes of a result."""
        if not self.codec:
            out[:] = data.view(self.dtype)
            return
        with np.errstate(all="ignore"):
            decoded = out if out.dtype == wide(self.dtype) else self.scratch()
            self.codec.decode_result(data, decoded)
            if decoded is not out:
                convert(decoded, out)


class Framing:
    """A layout under one compression. Get it from `framing_of`. Each `range` here is of blocks."""

    def __init__(self, layout: Layout, compression: str, by_tensor: bool = True) -> None:
        """Without `by_tensor`, every codec's rows span tensors, as in the journals of 0.1.0."""
        self._by_tensor = by_tensor
        self.layout = layout = layout.expanded()
        self.blocks = range(-(-layout.nbytes // BLOCK))
        self._codecs = {
            tensor: None if layout.specs[tensor].non_gradient else codec_for(compression, dtype)
            for _, _, dtype, tensor in layout.segments
        }
        self.lossy = any(self._codecs.values())
        offsets = np.zeros(len(self.blocks) + 1, np.int64)
        sizes = offsets[1:]
        for piece in self._pieces(self.blocks, 0):
            sizes[piece.start // BLOCK :][: piece.rows] += piece.size
        self.grain = int(sizes.max(initial=0)) if self.lossy else _WIDEST_ITEM_BYTES
        """The longest run of bytes that can only be reduced together."""
        # A list would take five times the memory, and any peer can claim a huge layout.
        self.offsets: Sequence[int] = np.cumsum(offsets, out=offsets).data
        """Where each block begins in the bytes that travel, and where the last one ends."""
        self.nbytes = self.offsets[-1]

    def size(self, blocks: range) -> int:
        return self.offsets[blocks.stop] - self.offsets[blocks.start]

    def blocks_in(self, nbytes: int) -> int:
        """How many whole blocks the first `nbytes` hold."""
        return bisect_right(self.offsets, nbytes) - 1

    def reducible(self, nbytes: int) -> int:
        """How many of the first `nbytes` can be reduced without the rest."""
        if self.lossy or nbytes == self.nbytes:
            return self.offsets[self.blocks_in(nbytes)]
        return nbytes - nbytes % _WIDEST_ITEM_BYTES

    def flat_bounds(self, blocks: range) -> tuple[int, int]:
        return blocks.start * BLOCK, min(blocks.stop * BLOCK, self.layout.nbytes)

    def pieces(self, blocks: range) -> Iterator[Piece]:
        """In order, and none of more than `CACHED_BLOCKS` rows."""
        for first in range(blocks.start, blocks.stop, CACHED_BLOCKS):
            part = range(first, min(first + CACHED_BLOCKS, blocks.stop))
            yield from self._pieces(part, self.offsets[first])

    def decode(self, wire: Bytes, flat: Bytes, blocks: range) -> None:
        for piece in self.pieces(blocks):
            piece.decode(piece.data(wire), piece.values(flat))

    def checksum(self, wire: Bytes, blocks: range, origin: int = 0) -> int:
        """The sum of the blocks' hashes, each seeded with its offset, modulo 2**64.

        So the checksums of a result's shards add up to the same, however it is split.
        """
        view, offsets, total = wire.data, self.offsets, 0
        for block in blocks:
            at = offsets[block]
            total += xxh3_64_intdigest(view[at - origin : offsets[block + 1] - origin], at)
        return total % 2**64

    def _pieces(self, blocks: range, at: int) -> Iterator[Piece]:
        segments = overlapping(self.layout.segments, *self.flat_bounds(blocks))
        for start, stop, dtype, tensor in segments:
            codec, non_gradient = self._codecs[tensor], self.layout.specs[tensor].non_gradient
            ends = [stop]
            if codec and codec.by_tensor and self._by_tensor:
                ends = [span.stop for span in overlapping(self.layout.spans, start, stop)]
            for end in ends:
                while start < end:
                    width = min(BLOCK - start % BLOCK, end - start)
                    rows = (end - start) // BLOCK if width == BLOCK else 1
                    length = width // dtype.itemsize
                    size = codec.size(length, wide(dtype).itemsize) if codec else width
                    yield Piece(start, at, rows, length, size, dtype, non_gradient, codec)
                    start, at = start + rows * width, at + rows * size


framing_of = lru_cache(maxsize=8)(Framing)
