"""Lossy codecs. Each turns rows of values into rows of bytes, of a length known beforehand.

A row is the part of one block that has one dtype, or for some codecs one tensor. Its bytes depend
on that row alone, and not on how a machine rounds or breaks ties.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradnet.tensors.casts import convert
from gradnet.tensors.layout import BLOCK, Array, Bytes, dtype_named

Noise = NDArray[np.uint16]
Terms = Iterable[tuple[float, Array]]
"""The factor and the rows of each contribution."""

_LONGEST_ROW = BLOCK // 2
_INDICES = np.arange(_LONGEST_ROW, dtype=np.uint32)
_SCATTER = (_INDICES * _INDICES * np.uint32(0x9E3779B1) >> 16).astype(np.uint16)
_FOLDS = 8
_GOLDEN = 40503  # 2**16 over the golden ratio: its multiples fill the range most evenly.


def noise_for(step: int) -> Noise:
    """What a reducer adds before rounding down, so that its errors cancel over the steps."""
    return _SCATTER + np.uint16(step * _GOLDEN % 2**16)


class Codec(ABC):
    """Encodes rows of float32 or float64. A row that isn't finite decodes to one that isn't."""

    by_tensor = False
    """Whether a row ends where a tensor does, so that no tensor starves its smaller neighbour."""

    @abstractmethod
    def size(self, count: int, itemsize: int) -> int:
        """The bytes for a row of `count` values."""

    @abstractmethod
    def encode(self, rows: Array, out: Bytes, noise: Noise | None = None) -> None:
        """Fill `out`. A contribution is rounded to the nearest, and a result with `noise`."""

    @abstractmethod
    def decode(self, data: Bytes, out: Array) -> None:
        """Fill `out` from a contribution, whatever the bytes are."""

    def encode_result(self, rows: Array, out: Bytes, noise: Noise, terms: Terms) -> None:
        """`rows` are the sum of `terms`, up to a factor."""
        self.encode(rows, out, noise)

    def decode_result(self, data: Bytes, out: Array) -> None:
        self.decode(data, out)

    def give_back(self, rows: Array, sent: Bytes, delivered: Bytes) -> None:  # noqa: B027
        """Add to `rows` what a contributor `sent` and the reducer left out of the result."""


class HalfFloats(Codec):
    """A power of two that brings the row's largest value just below 2**15, and 16 bits a value."""

    def __init__(self, name: str, mantissa: int) -> None:
        self._dtype = dtype_named(name)
        self._dropped = 23 - mantissa
        self._largest = 2.0**15 - 2.0 ** (14 - mantissa)

    def size(self, count: int, itemsize: int) -> int:
        return itemsize + 2 * count

    def encode(self, rows: Array, out: Bytes, noise: Noise | None = None) -> None:
        largest, tiny = _largest(rows), float(np.finfo(rows.dtype).tiny)
        unit = np.maximum(np.ldexp(np.ones_like(largest), np.frexp(largest)[1] - 15), tiny)
        unit = np.where(np.isfinite(largest), unit, largest)
        scaled = (rows / unit).astype(np.float32, copy=False)
        np.clip(scaled, -self._largest, self._largest, out=scaled)  # Or it might round to infinity.
        if noise is not None:
            bits = scaled.view(np.uint32)
            bits += noise[: rows.shape[1]] >> (16 - self._dropped)
            bits &= np.uint32(2**32 - 2**self._dropped)
        head, body = _split(out, rows.dtype, 1, self._dtype)
        head[:] = unit
        convert(scaled, body)

    def decode(self, data: Bytes, out: Array) -> None:
        unit, body = _split(data, out.dtype, 1, self._dtype)
        convert(body, out)
        out *= unit


class _Levels(Codec):
    """The largest magnitude of each group of values, and each value in whole parts of that."""

    _GROUP: int
    _PARTS: int

    def size(self, count: int, itemsize: int) -> int:
        return self._groups(count) * itemsize + self._body_size(count)

    def encode(self, rows: Array, out: Bytes, noise: Noise | None = None) -> None:
        count = rows.shape[1]
        groups = self._grouped(rows)
        largest = _largest(groups)
        levels = (groups / np.where(largest == 0, 1, largest)).reshape(len(rows), -1)[:, :count]
        head, body = _split(out, rows.dtype, self._groups(count), np.dtype(np.int8))
        head[:] = largest[..., 0]
        self._pack(_levels(levels, noise, self._PARTS), body)

    def decode(self, data: Bytes, out: Array) -> None:
        count = out.shape[1]
        largest, body = _split(data, out.dtype, self._groups(count), np.dtype(np.int8))
        np.divide(self._unpacked(body)[:, :count], self._PARTS, out=out, dtype=out.dtype)
        groups = self._grouped(out)
        groups *= largest[..., None]
        if count % self._GROUP:
            out[:] = groups.reshape(len(out), -1)[:, :count]

    def _body_size(self, count: int) -> int:
        return count

    def _pack(self, levels: Array, body: Array) -> None:
        body[:] = levels

    def _unpacked(self, body: Array) -> Array:
        return body

    def _groups(self, count: int) -> int:
        return -(-count // self._GROUP)

    def _grouped(self, rows: Array) -> Array:
        """A view, or else a copy that is padded with zeros."""
        if padding := -rows.shape[1] % self._GROUP:  # `np.pad` takes many times as long.
            rows = np.concatenate([rows, np.zeros((len(rows), padding), rows.dtype)], axis=1)
        return rows.reshape(len(rows), -1, self._GROUP)


class Int8(_Levels):
    """A byte for each value."""

    _GROUP, _PARTS = 256, 127


class Int4(_Levels):
    """The first half of a row is in the low four bits of the bytes, and the rest in the high."""

    by_tensor = True
    _GROUP, _PARTS = 128, 7

    def _body_size(self, count: int) -> int:
        return -(-count // 2)

    def _pack(self, levels: Array, body: Array) -> None:
        whole, half = levels.astype(np.int8), body.shape[1]
        np.bitwise_and(whole[:, :half], 15, out=body)
        body[:, : whole.shape[1] - half] |= whole[:, half:] * np.int8(16)

    def _unpacked(self, body: Array) -> Array:
        halves: Array = np.concatenate([body * np.int8(16), body], axis=1)
        halves >>= 4
        return halves


class TopK(Codec):
    """A contribution has the row's largest values, unrounded, and then their indices.

    Contributors choose different indices. A result with as few values as one contribution would
    omit most of what they sent, and delay each value several times as long. So a result packs
    nearly three times as many into the same bytes: the largest magnitude, each value in 127ths of
    that, each index's low byte, and the high bytes as a bit at (high byte + position), after Elias
    and Fano.
    """

    by_tensor = True

    def __init__(self, fraction: float) -> None:
        self._fraction = fraction

    def size(self, count: int, itemsize: int) -> int:
        return self._kept(count) * (itemsize + 2)

    def encode(self, rows: Array, out: Bytes, noise: Noise | None = None) -> None:
        self._encode(rows, rows, out, noise)

    def encode_result(self, rows: Array, out: Bytes, noise: Noise, terms: Terms) -> None:
        """Keep the indices at which the most magnitude was sent, whatever the sums there are.

        Otherwise values that cancel would return to their senders' residuals for ever, and grow.
        """
        sent, scratch = np.zeros_like(rows), np.empty_like(rows)
        for factor, term in terms:
            np.abs(term, out=scratch)
            sent += scratch if factor == 1 else np.multiply(scratch, factor, out=scratch)
        self._encode(rows, sent, out, noise)

    def _encode(self, rows: Array, ranks: Array, out: Bytes, noise: Noise | None) -> None:
        if noise is None or not (kept := self._kept_in_result(rows)):
            values, indices = self._fields(out, rows)
            indices[:] = _indices_of_largest(ranks, indices.shape[1])
            values[:] = rows.take(_flat(indices, rows))
            return
        largest, levels, low, high = _result_fields(out, rows, kept)
        found = _indices_of_largest(ranks, kept)
        values = rows.take(_flat(found, rows))
        largest[:] = scale = _largest(values)
        levels[:], low[:] = _levels(values / np.where(scale == 0, 1, scale), noise), found
        bits = np.zeros((len(rows), 8 * high.shape[1]), bool)
        bits.put(_flat((found >> 8) + _INDICES[:kept], bits), True)
        high[:] = np.packbits(bits, axis=1)

    def decode(self, data: Bytes, out: Array) -> None:
        _scatter(*self._fields(data, out), out)

    def decode_result(self, data: Bytes, out: Array) -> None:
        if kept := self._kept_in_result(out):
            largest, levels, _, _ = _result_fields(data, out, kept)
            values = np.divide(levels, 127, dtype=out.dtype) * largest
        else:
            values, _ = self._fields(data, out)
        _scatter(values, self._result_indices(data, out), out)

    def give_back(self, rows: Array, sent: Bytes, delivered: Bytes) -> None:
        values, indices = self._fields(sent, rows)
        arrived = np.minimum(self._result_indices(delivered, rows), rows.shape[1] - 1)
        at, in_result = _flat(indices, rows), np.zeros(rows.size, bool)
        in_result[_flat(arrived, rows)] = True
        rows.put(at, rows.take(at) + np.where(in_result[at], 0, values))

    def _kept(self, count: int) -> int:
        return math.ceil(count * self._fraction)

    def _kept_in_result(self, like: Array) -> int:
        """How many values a result's row has, or 0 if too few more to pay for rounding them."""
        count = like.shape[1]
        bits = 8 * (self.size(count, like.itemsize) - like.itemsize) - (count - 1) // 256
        kept = min(count, bits // 17)
        return kept if kept >= 2 * self._kept(count) else 0

    def _fields(self, data: Bytes, like: Array) -> tuple[Array, Array]:
        return _split(data, like.dtype, self._kept(like.shape[1]), np.dtype(np.uint16))

    def _result_indices(self, data: Bytes, like: Array) -> Array:
        if not (kept := self._kept_in_result(like)):
            return self._fields(data, like)[1]
        _, _, low, high = _result_fields(data, like, kept)
        bits = np.unpackbits(high, axis=1).view(bool)
        broken = np.bitwise_count(high).sum(axis=1) != kept
        if broken.any():
            bits[broken] = np.arange(bits.shape[1]) < kept
        indices: Array = np.flatnonzero(bits).reshape(-1, kept) - _flat(_INDICES[:kept], bits)
        indices <<= 8
        indices |= low
        indices[broken] = like.shape[1]
        return indices


def _indices_of_largest(rows: Array, kept: int) -> Array:
    """The sorted indices of each row's `kept` largest magnitudes."""
    count = rows.shape[1]
    # A key is a magnitude whose last bits are replaced by its index, so no two are equal.
    keys = rows.view(f"u{rows.itemsize}") << 1
    keys &= ~keys.dtype.type(_LONGEST_ROW - 1)
    keys |= _INDICES[:count]
    if count % _FOLDS == 0 and 4 * _FOLDS * kept <= count:
        # Folded into columns, a row has its largest keys in the columns with the largest maxima.
        width = count // _FOLDS
        maxima = keys.reshape(-1, _FOLDS, width).max(axis=1)
        maxima.partition(width - kept, axis=1)
        columns = (maxima[:, width - kept :] & (_LONGEST_ROW - 1)).astype(np.intp) % width
        starts = np.arange(0, keys.size, width).reshape(-1, _FOLDS, 1)
        keys = keys.take(starts + columns[:, None]).reshape(len(rows), count := _FOLDS * kept)
    keys.partition(count - kept, axis=1)
    return np.sort((keys[:, count - kept :] & (_LONGEST_ROW - 1)).astype(np.int32), axis=1)


def _result_fields(data: Bytes, like: Array, kept: int) -> list[Array]:
    largest, body = _split(data, like.dtype, 1, data.dtype)
    return [largest, body[:, :kept].view(np.int8), body[:, kept : 2 * kept], body[:, 2 * kept :]]


def _scatter(values: Array, indices: Array, out: Array) -> None:
    """A row with an index beyond its end becomes NaN."""
    out[:] = 0
    if indices.max() >= out.shape[1]:
        out[indices.max(axis=1) >= out.shape[1]] = np.nan
        indices = np.minimum(indices, out.shape[1] - 1)
    out.put(_flat(indices, out), values)


def _flat(indices: Array, rows: Array) -> Array:
    flat: Array = indices + np.arange(0, rows.size, rows.shape[1])[:, None]
    return flat


def _levels(fractions: Array, noise: Noise | None, parts: int = 127) -> Array:
    """Turn values from -1 to 1 into whole `parts`, in place."""
    fractions *= parts
    if noise is None:
        np.rint(fractions, out=fractions)
    else:
        fractions += (noise[: fractions.shape[1]] + np.float32(0.5)) / 2**16
        np.floor(fractions, out=fractions)
    return fractions


def codec_for(compression: str, dtype: np.dtype[Any]) -> Codec | None:
    """The codec for gradients of `dtype`, or `None` if they travel as they are."""
    match compression.split(":"):
        case ["bf16"] if dtype.itemsize > 2:
            return HalfFloats("bfloat16", 7)
        case ["fp16"] if dtype.itemsize > 2:
            return HalfFloats("float16", 10)
        case ["int8"]:
            return Int8()
        case ["int4"]:
            return Int4()
        case ["topk", fraction]:
            return TopK(float(fraction))
    return None


def _largest(values: Array) -> Array:
    """The largest magnitude along the last axis. As integers, magnitudes compare faster."""
    doubled = values.view(f"u{values.itemsize}") << 1
    largest: Array = doubled.max(axis=-1, keepdims=True) >> 1
    return largest.view(values.dtype)


def _split(
    data: Bytes, head: np.dtype[Any], count: int, body: np.dtype[Any]
) -> tuple[Array, Array]:
    """Each row of `data` as `count` values of `head`, and the rest as values of `body`."""
    cut = count * head.itemsize
    return data[:, :cut].view(head), data[:, cut:].view(body)
