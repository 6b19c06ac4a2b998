"""Error feedback: what a codec has left out of a peer's gradients goes into its later ones."""

from collections import deque
from typing import NamedTuple

import numpy as np

from gradnet.tensors.buffers import BufferPool
from gradnet.tensors.framing import Framing, Piece
from gradnet.tensors.layout import Array, Bytes, Span, TensorSpec, largest_value, overlapping, wide
from gradnet.tensors.packing import Packed

_MAX_RATIO = 1024.0
"""A contribution that counts for next to nothing carries at most so many times the residual's
values, and the rest waits."""
_SPIKE = 4.0
"""A result is a spike if it is clipped so many times harder than one of the last 32 was."""


class _Owed(NamedTuple):
    """The group is owed `values` times `coefficient`."""

    values: Array
    coefficient: float


class Residual:
    """It changes only in `settle`, so an attempt that comes to nothing leaves no trace."""

    def __init__(self) -> None:
        self._owed: dict[TensorSpec, _Owed] = {}
        self._buffers = BufferPool()
        self._scales: deque[float] = deque(maxlen=32)

    def draft(self, framing: Framing, gradient: Packed, coefficient: float) -> "Draft":
        """For a step whose result will hold this peer's gradient times `coefficient`."""
        owed = self._owed if coefficient else {}
        return Draft(framing, gradient, coefficient, owed, self._buffers)

    def settle(self, draft: "Draft", result: Bytes, scale: float = 1.0) -> None:
        """The contribution that `draft` encoded is in `result`, given as it travelled.

        `scale` is the factor by which that result is clipped.
        """
        if not draft.coefficient:
            return
        now = draft.remainder(result)
        for spec, owed in self._owed.items():
            if spec not in now:  # Nobody had this tensor. As a view it would keep all the others.
                now[spec] = owed._replace(values=np.require(owed.values, requirements="O"))
        # The rest of a spike is clipped with it, or it would crowd out the gradients of many later
        # steps. Steady clipping leaves the residual alone: that is clipped when it is sent.
        if (cut := scale / max(self._scales, default=1.0)) < 1 / _SPIKE:
            now = {spec: _Owed(owed.values, owed.coefficient * cut) for spec, owed in now.items()}
        self._scales.append(scale or 1.0)
        self._owed = now

    def clear(self) -> None:
        self._owed = {}


class Draft:
    """One attempt's encoding of a gradient with its residual, made shard by shard."""

    def __init__(
        self,
        framing: Framing,
        gradient: Packed,
        coefficient: float,
        owed: dict[TensorSpec, _Owed],
        buffers: BufferPool,
    ) -> None:
        self.coefficient = coefficient
        self._owed = owed
        self._framing = framing
        self._gradient = gradient
        self.wire = np.empty(framing.nbytes, np.uint8)
        self._encoded = 0
        segments = [
            s for s in framing.layout.segments if not framing.layout.specs[s.tensor].non_gradient
        ]
        sizes = [(s.stop - s.start) // s.dtype.itemsize * wide(s.dtype).itemsize for s in segments]
        parts = np.split(buffers.take(sum(sizes)), np.cumsum(sizes[:-1], dtype=int))
        self._left = {
            segment.dtype: (segment.start, part.view(wide(segment.dtype)))
            for segment, part in zip(segments, parts, strict=False)
        }

    @property
    def complete(self) -> bool:
        return self._encoded == len(self._framing.blocks)

    def encode(self, blocks: range) -> None:
        """Fill `wire` for `blocks`, each of which is asked for once."""
        framing = self._framing
        for piece in framing.pieces(blocks):
            data = piece.data(self.wire)
            if piece.codec:
                with np.errstate(all="ignore"):
                    rows, sent = self._corrected(piece), piece.scratch()
                    piece.codec.encode(rows, data)
                    piece.codec.decode(data, sent)
                    rows -= sent
            else:
                raw = self._gradient.read(framing.layout, piece.start, piece.stop)
                data[:] = np.frombuffer(raw, np.uint8).reshape(data.shape)
        self._encoded += len(blocks)

    def remainder(self, result: Bytes) -> dict[TensorSpec, _Owed]:
        """What the group is owed, given the result that holds this contribution."""
        layout, compressed = self._framing.layout, set()
        for piece in self._framing.pieces(self._framing.blocks):
            if piece.codec:
                compressed.add(piece.dtype)
                piece.codec.give_back(self._rows(piece), piece.data(self.wire), piece.data(result))
        return {
            layout.specs[span.tensor]: self._owed_on(span)
            for span in layout.spans
            if span.dtype in compressed and not layout.specs[span.tensor].non_gradient
        }

    def _owed_on(self, span: Span) -> _Owed:
        """What this contribution left out of a tensor, and what it had no room to carry."""
        left, before = self._part(span), self._owed.get(self._framing.layout.specs[span.tensor])
        if not before or (waiting := before.coefficient - self.coefficient * _MAX_RATIO) <= 0:
            return _Owed(left, self.coefficient)
        coefficient = self.coefficient + waiting
        with np.errstate(all="ignore"):
            left *= self.coefficient / coefficient
            left += before.values * (waiting / coefficient)
        return _Owed(left, coefficient)

    def _corrected(self, piece: Piece) -> Array:
        layout = self._framing.layout
        for span in overlapping(layout.spans, piece.start, piece.stop):
            (view,) = self._gradient.views(layout, span.start, span.stop)
            gradient, out = np.frombuffer(view, span.dtype), self._part(span)
            if owed := self._owed.get(layout.specs[span.tensor]):
                first = (span.start - layout.offsets[span.tensor]) // span.dtype.itemsize
                ratio = min(owed.coefficient / self.coefficient, _MAX_RATIO)
                _add_within_range(gradient, owed.values[first:][: len(out)], ratio, out)
            else:
                out[:] = gradient
        return self._rows(piece)

    def _rows(self, piece: Piece) -> Array:
        return self._part(piece).reshape(piece.rows, piece.length)

    def _part(self, span: Span | Piece) -> Array:
        origin, values = self._left[span.dtype]
        itemsize = span.dtype.itemsize
        return values[(span.start - origin) // itemsize : (span.stop - origin) // itemsize]


def _add_within_range(gradient: Array, owed: Array, ratio: float, out: Array) -> None:
    """gradient + ratio * owed, but no finite gradient is taken beyond the range of its dtype.

    Such a contribution would be refused with its residual unchanged, and so would every later one.
    """
    overflows: list[object] = []
    with np.errstate(over="call", call=lambda *event: overflows.append(event)):
        np.add(gradient, owed if ratio == 1 else owed * ratio, out=out, dtype=out.dtype)
    if overflows or gradient.dtype != out.dtype:
        limit = largest_value(gradient.dtype)
        if not -limit <= out.min() <= out.max() <= limit:
            np.clip(out, -limit, limit, out=out, where=np.isfinite(gradient))
