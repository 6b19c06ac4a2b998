"""Error feedback: what a codec has left out of a peer's gradients goes into its later ones.

    corrected = gradient + residual
    sent      = decode(encode(corrected))
    residual  = corrected - sent

A result holds each gradient times a coefficient, which may differ from step to step. So a residual
is kept with its coefficient, and is converted to the new step's when it is added.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from typing import NamedTuple

import numpy as np

from gradnet.tensors.buffers import BufferPool
from gradnet.tensors.casts import convert, widened
from gradnet.tensors.framing import Framing, Piece
from gradnet.tensors.layout import (
    Array,
    Bytes,
    Layout,
    Span,
    TensorSpec,
    dtype_named,
    largest_value,
    name_of,
    overlapping,
    wide,
)
from gradnet.tensors.packing import Packed

_MAX_RATIO = 1024.0
"""A residual is multiplied by at most this to make up for a contribution's tiny coefficient. The
rest of it waits for a later step."""
_SPIKE = 4.0
"""A result is a spike if it is clipped this many times harder than one of the last 32 of its
phase was."""
_COEFFICIENT, _CLIP_FACTORS = "#coefficient", "#clip_factors"


class _TensorResidual(NamedTuple):
    """What results have yet to get of one tensor: `values` times `coefficient`."""

    values: Array
    coefficient: float


class Residual:
    """One peer's residuals. They change only in `settle`, so a failed attempt leaves no trace."""

    def __init__(self) -> None:
        self._residuals: dict[TensorSpec, _TensorResidual] = {}
        self._buffers = BufferPool()
        self._clip_factors: dict[str, deque[float]] = {}  # By phase.
        self._loaded: dict[str, _TensorResidual] = {}  # By name, until a layout has that tensor.

    def new_draft(self, framing: Framing, gradient: Packed, coefficient: float) -> "Draft":
        """Begin to encode `gradient`, for a result that will hold it times `coefficient`."""
        if self._loaded:
            self._adopt_loaded(framing.layout)
        residuals = self._residuals if coefficient else {}
        return Draft(framing, gradient, coefficient, residuals, self._buffers)

    def settle(self, draft: "Draft", result: Bytes, scale: float = 1.0, phase: str = "") -> None:
        """Keep what `draft` left out, now that it is committed in the still encoded `result`.

        `scale` is the factor by which that result is clipped.
        """
        if not draft.coefficient:
            return
        kept = draft.remainder(result)
        # A spike's residual is clipped with it, or it would crowd out the gradients of many later
        # steps. Under steady clipping a residual is left alone, as it is clipped when it is sent.
        clip_factors = self._clip_factors.setdefault(phase, deque(maxlen=32))
        if (shrink := scale / max(clip_factors, default=1.0)) < 1 / _SPIKE:
            kept = {s: r._replace(coefficient=r.coefficient * shrink) for s, r in kept.items()}
        clip_factors.append(scale or 1.0)
        for spec, old in self._residuals.items():
            if spec not in kept:  # No peer had this tensor. Copy it, to free the old buffer.
                kept[spec] = old._replace(values=np.require(old.values, requirements="O"))
        self._residuals = kept

    def clear(self) -> None:
        self._residuals, self._loaded = {}, {}

    def saved(self) -> dict[str, Array]:
        """Copies of the residuals, by tensor name.

        For a resumed run to be equal to the bit, there are small further entries: each tensor's
        coefficient under `NAME#coefficient`, and each phase's clipping under `PHASE#clip_factors`.
        """
        residuals = dict(self._loaded)
        for spec, residual in reversed(self._residuals.items()):  # Of two shapes, the newer wins.
            shaped = residual.values.reshape(spec.shape)
            residuals[name_of(spec.path)] = residual._replace(values=shaped)
        saved = {phase + _CLIP_FACTORS: np.array(f) for phase, f in self._clip_factors.items()}
        for name, (values, coefficient) in residuals.items():
            saved[name], saved[name + _COEFFICIENT] = values.copy(), np.array([coefficient])
        return saved

    def load(self, saved: Mapping[str, Array]) -> None:
        """Replace everything with what `saved()` gave."""
        self._residuals, self._loaded, self._clip_factors = {}, {}, {}
        for key, values in saved.items():
            if key.endswith(_CLIP_FACTORS):
                phase = key.removesuffix(_CLIP_FACTORS)
                self._clip_factors[phase] = deque(values.tolist(), maxlen=32)
            elif not key.endswith(_COEFFICIENT):
                coefficient = saved.get(key + _COEFFICIENT, np.ones(1)).item()
                self._loaded[key] = _TensorResidual(values.copy(), coefficient)

    def _adopt_loaded(self, layout: Layout) -> None:
        """A loaded residual whose tensor now has another shape is dropped."""
        for spec in layout.specs:
            loaded = self._loaded.pop(name_of(spec.path), None) if spec.dtype else None
            if spec.dtype and loaded and loaded.values.shape == spec.shape:
                values = loaded.values.astype(wide(dtype_named(spec.dtype)), copy=False)
                self._residuals[spec] = loaded._replace(values=values.ravel())


@dataclass(eq=False)
class Draft:
    """One attempt's encoding of a gradient with its residual, made shard by shard."""

    _framing: Framing
    _gradient: Packed
    coefficient: float
    _residuals: dict[TensorSpec, _TensorResidual]
    buffers: InitVar[BufferPool]

    def __post_init__(self, buffers: BufferPool) -> None:
        self.wire = np.empty(self._framing.nbytes, np.uint8)
        self._encoded_blocks = 0
        layout = self._framing.layout
        segments = [s for s in layout.segments if not layout.specs[s.tensor].non_gradient]
        sizes = [(s.stop - s.start) // s.dtype.itemsize * wide(s.dtype).itemsize for s in segments]
        parts = np.split(buffers.take(sum(sizes)), np.cumsum(sizes[:-1], dtype=int))
        # By dtype: its offset in the layout, and the memory for its new residuals.
        self._new_residuals = {
            segment.dtype: (segment.start, part.view(wide(segment.dtype)))
            for segment, part in zip(segments, parts, strict=False)
        }

    @property
    def complete(self) -> bool:
        return self._encoded_blocks == len(self._framing.blocks)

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
                    rows -= sent  # `rows` is a view, so this writes the new residual.
            else:
                raw = self._gradient.read(framing.layout, piece.start, piece.stop)
                data[:] = np.frombuffer(raw, np.uint8).reshape(data.shape)
        self._encoded_blocks += len(blocks)

    def remainder(self, result: Bytes) -> dict[TensorSpec, _TensorResidual]:
        """The new residuals, given the result that holds this contribution."""
        layout, compressed = self._framing.layout, set()
        for piece in self._framing.pieces(self._framing.blocks):
            if piece.codec:
                compressed.add(piece.dtype)
                sent, delivered = piece.data(self.wire), piece.data(result)
                piece.codec.give_back(self._rows(piece), sent, delivered)
        return {
            layout.specs[span.tensor]: self._residual_of(span)
            for span in layout.spans
            if span.dtype in compressed and not layout.specs[span.tensor].non_gradient
        }

    def _residual_of(self, span: Span) -> _TensorResidual:
        """What this contribution left out of a tensor, and what `_MAX_RATIO` held back."""
        values = self._part(span)
        before = self._residuals.get(self._framing.layout.specs[span.tensor])
        if not before or (held_back := before.coefficient - self.coefficient * _MAX_RATIO) <= 0:
            return _TensorResidual(values, self.coefficient)
        coefficient = self.coefficient + held_back
        with np.errstate(all="ignore"):
            values *= self.coefficient / coefficient
            values += before.values * (held_back / coefficient)
        return _TensorResidual(values, coefficient)

    def _corrected(self, piece: Piece) -> Array:
        """The gradient plus the old residual, in the memory of the new residual."""
        layout = self._framing.layout
        for span in overlapping(layout.spans, piece.start, piece.stop):
            (view,) = self._gradient.views(layout, span.start, span.stop)
            gradient, out = np.frombuffer(view, span.dtype), self._part(span)
            if residual := self._residuals.get(layout.specs[span.tensor]):
                first = (span.start - layout.offsets[span.tensor]) // span.dtype.itemsize
                ratio = min(residual.coefficient / self.coefficient, _MAX_RATIO)
                _add_within_range(gradient, residual.values[first:][: len(out)], ratio, out)
            else:
                convert(gradient, out)
        return self._rows(piece)

    def _rows(self, piece: Piece) -> Array:
        return self._part(piece).reshape(piece.rows, piece.length)

    def _part(self, span: Span | Piece) -> Array:
        origin, values = self._new_residuals[span.dtype]
        itemsize = span.dtype.itemsize
        return values[(span.start - origin) // itemsize : (span.stop - origin) // itemsize]


def _add_within_range(gradient: Array, residual: Array, ratio: float, out: Array) -> None:
    """gradient + ratio * residual, clamped to the dtype's range wherever the gradient is finite.

    A contribution that overflows is refused with its residual unchanged, so all later ones are too.
    """
    overflows: list[object] = []
    with np.errstate(over="call", call=lambda *event: overflows.append(event)):
        np.add(widened(gradient), residual if ratio == 1 else residual * ratio, out=out)
    if overflows or gradient.dtype != out.dtype:
        limit = largest_value(gradient.dtype)
        if not -limit <= out.min() <= out.max() <= limit:
            np.clip(out, -limit, limit, out=out, where=np.isfinite(gradient))
