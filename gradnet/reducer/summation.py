"""The result of one share of an attempt, built shard by shard."""

from collections.abc import Sequence

import numpy as np

from gradnet.protocol.actions import Collect, ReduceInline
from gradnet.protocol.messages import NON_FINITE, Assign, ShareFailed, ShareReduced
from gradnet.tensors.buffers import BufferPool
from gradnet.tensors.casts import all_finite
from gradnet.tensors.codecs import noise_for
from gradnet.tensors.framing import CACHED_BLOCKS, Piece
from gradnet.tensors.layout import BLOCK, Array, Bytes, Span, largest_value, overlapping
from gradnet.tensors.norms import BlockNorms, ContributionMeter
from gradnet.tensors.packing import Packed
from gradnet.tensors.rules import NonFiniteError, Rule, combine, combine_unchecked


class Summation:
    """One share's sum. Any thread may use it, one at a time. It never writes to a contribution."""

    def __init__(self, assignment: Assign, buffers: BufferPool | None = None) -> None:
        self._step, self._attempt = assignment.step, assignment.attempt
        self._framing, self._share = assignment.framing, assignment.share_framing
        self.wire = (buffers or BufferPool()).take(self._share.nbytes)
        """The share's result, as encoded. `ShareFraming.place` says in which order."""
        self.done = 0
        """The result's stream is final up to this offset."""
        self._norms = BlockNorms(assignment.layout)
        self._checksum = 0
        self._rule = rule = assignment.rule
        self._meter = ContributionMeter(len(rule.factors), rule.gain) if rule.measured else None
        self._unmeasured: list[Bytes] = []  # Each copy of a block that has come only in part.

    def add(self, copies: Sequence[Bytes], stop: int) -> None:
        """Reduce every contributor's copy of the bytes from `done` to `stop`.

        `ShareFraming.reducible` says where that may be. Raises `NonFiniteError`.
        """
        begun = self.done
        for start, end in self._share.spans(begun, stop):
            origin = start - self._share.place(self.done, self.done + end - start)[0]
            copies_origin = start - (self.done - begun)
            add = self._add_lossy if self._framing.lossy else self._add_exact
            add(copies, copies_origin, origin, start, end)
            self.done += end - start

    def _add_exact(
        self, copies: Sequence[Bytes], copies_origin: int, origin: int, start: int, end: int
    ) -> None:
        """Sum, measure and hash a few blocks at a time, while they are in the cache.

        Offsets count from the start of the whole result. The first byte of each copy would lie at
        `copies_origin` there, and that of `wire` at `origin`.
        """
        framing = self._framing
        while start < end:
            stop = min(end, (start // BLOCK + CACHED_BLOCKS) * BLOCK)
            for segment in overlapping(framing.layout.segments, start, stop):
                first, last = segment.start - copies_origin, segment.stop - copies_origin
                self._sum([c[first:last].view(segment.dtype) for c in copies], segment, origin)
            if completed := range(start // BLOCK, framing.blocks_in(stop)):
                self._checksum += framing.checksum(self.wire, completed, origin)
            if self._meter:
                added = [copy[start - copies_origin : stop - copies_origin] for copy in copies]
                self._measure(self._meter, added, completed, origin)
            start = stop

    def _sum(self, parts: list[Array], segment: Span, origin: int) -> None:
        start, stop, dtype, tensor = segment
        out = self.wire[start - origin : stop - origin].view(dtype)
        if self._framing.layout.specs[tensor].non_gradient:
            combine(self._rule_for(non_gradient=True), parts, out)
            return
        combine_unchecked(self._rule, parts, out)
        if not self._norms.add(self.wire, origin, start, stop, dtype):
            combine(self._rule, parts, out)  # It mends an overflow, or names the culprits.
            self._norms.add(self.wire, origin, start, stop, dtype)

    def _add_lossy(
        self, copies: Sequence[Bytes], copies_origin: int, origin: int, start: int, end: int
    ) -> None:
        """Like `_add_exact`, for whole blocks."""
        framing = self._framing
        blocks = range(framing.blocks_in(start), framing.blocks_in(end))
        for piece in framing.pieces(blocks):
            parts = [piece.data(copy, copies_origin) for copy in copies]
            values = self._reduce(piece, parts, piece.data(self.wire, origin))
            if not piece.non_gradient:
                flat = values.reshape(-1).view(np.uint8)
                self._norms.add(flat, piece.start, piece.start, piece.stop, piece.dtype)
        self._checksum += framing.checksum(self.wire, blocks, origin)

    def result(self) -> ShareReduced:
        measures = self._meter.result() if self._meter else ()
        checksum = self._checksum % 2**64
        return ShareReduced(self._step, self._attempt, checksum, self._norms.result(), measures)

    def _measure(
        self, meter: ContributionMeter, copies: list[Bytes], completed: range, origin: int
    ) -> None:
        """Measure whole blocks only, so that it makes no difference where shards end."""
        if self._unmeasured:
            copies = [np.concatenate(pair) for pair in zip(self._unmeasured, copies, strict=True)]
        first, last = self._framing.flat_bounds(completed)
        for piece in self._framing.pieces(completed):
            if not piece.non_gradient:
                parts = [piece.values(copy, first) for copy in copies]
                meter.add(parts, piece.values(self.wire, origin))
        measured = last - first
        self._unmeasured = [copy[measured:].copy() for copy in copies if measured < len(copy)]

    def _rule_for(self, non_gradient: bool) -> Rule:
        return (self._rule.non_gradient if non_gradient else None) or self._rule

    def _reduce(self, piece: Piece, parts: list[Bytes], out: Bytes) -> Array:
        """Fill `out`. Returns the values as peers decode them, on which the clip bound holds."""
        if not (codec := piece.codec):
            values, result = [part.view(piece.dtype) for part in parts], out.view(piece.dtype)
            rule = self._rule_for(piece.non_gradient)
            combine(rule, [rows.reshape(-1) for rows in values], result.reshape(-1))
            if self._meter and not piece.non_gradient:
                self._meter.add(values, result)
            return out
        total, decoded = piece.scratch(), [piece.scratch() for _ in parts]
        with np.errstate(all="ignore"):
            for part, rows in zip(parts, decoded, strict=True):
                codec.decode(part, rows)
            combine(self._rule, [rows.reshape(-1) for rows in decoded], total.reshape(-1))
            terms = zip(self._rule.factors, decoded, strict=True)
            codec.encode_result(total, out, noise_for(self._step), terms)
        delivered = total if total.dtype == piece.dtype else np.empty(total.shape, piece.dtype)
        piece.decode(out, delivered)
        if not all_finite(delivered):
            # Bytes may decode to more than the dtype holds. No peer's own gradient does.
            limit = largest_value(piece.dtype)
            raise NonFiniteError([i for i, rows in enumerate(decoded) if abs(rows).max() > limit])
        if self._meter:
            self._meter.add(decoded, delivered)
        return delivered


def non_finite(assignment: Assign, error: NonFiniteError) -> ShareFailed:
    culprits = tuple(assignment.contributors[position] for position in error.positions)
    return ShareFailed(assignment.step, assignment.attempt, culprits, NON_FINITE)


def no_memory(task: Assign | Collect) -> ShareFailed:
    return ShareFailed(task.step, task.attempt, (), "it has no memory for its share")


def reduce_inline(action: ReduceInline) -> tuple[ShareReduced | ShareFailed, bytes | None]:
    """Reduce contributions that came in control messages. Returns the report and the result."""
    assignment, layout, copies = action.order, action.order.layout, []
    for contribution in action.contributions:
        copy = np.frombuffer(contribution.data or b"", np.uint8)
        if contribution.layout != layout:
            packed = Packed(contribution.layout, contribution.layout.views(copy))
            copy = np.frombuffer(packed.read(layout, 0, layout.nbytes), np.uint8)
        copies.append(copy)
    try:
        summation = Summation(assignment)
        summation.add(copies, layout.nbytes)
    except NonFiniteError as error:
        return non_finite(assignment, error), None
    except MemoryError:
        return no_memory(assignment), None
    return summation.result(), summation.wire.tobytes()
