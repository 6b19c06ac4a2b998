"""Lossy codecs. Each turns rows of values into rows of bytes, of a length known beforehand.

A row is the part of one block that has one dtype. Its bytes depend on that row alone, and on no
machine's way of rounding or breaking ties.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradnet.tensors.layout import BLOCK, DTYPES, Array, Bytes

Noise = NDArray[np.uint16]

_LONGEST_ROW = BLOCK // 2
_PLACES = np.arange(_LONGEST_ROW, dtype=np.uint32)
_SCATTER = (_PLACES * _PLACES * np.uint32(0x9E3779B1) >> 16).astype(np.uint16)
_GOLDEN = 40503  # 2**16 over the golden ratio: its multiples fill the range most evenly.


def noise_for(step: int) -> Noise:
    """What a reducer adds before rounding down, so that its errors cancel over the steps."""
    return _SCATTER + np.uint16(step * _GOLDEN % 2**16)


class Codec(ABC):
    """Values are float32 or float64. A row with NaN or infinity decodes to one that has some."""

    @abstractmethod
    def size(self, count: int, itemsize: int) -> int:
        """The bytes for a row of `count` values."""

    @abstractmethod
    def encode(self, rows: Array, out: Bytes, noise: Noise | None = None) -> None:
        """Fill `out`, rounding to the nearest value unless there is `noise`."""

    @abstractmethod
    def decode(self, data: Bytes, out: Array) -> None:
        """Fill `out`, whatever the bytes are."""

    def give_back(self, rows: Array, sent: Bytes, delivered: Bytes) -> None:  # noqa: B027
        """Add to `rows` what a contributor `sent` and the reducer left out of the result."""


class HalfFloats(Codec):
    """A power of two that brings the row's largest value just below 2**15, and 16 bits a value."""

    def __init__(self, name: str, mantissa: int) -> None:
        self._dtype = DTYPES[name]
        self._dropped = 23 - mantissa
        self._largest = 2.0**15 - 2.0 ** (14 - mantissa)

    def size(self, count: int, itemsize: int) -> int:
        return itemsize + 2 * count

    def encode(self, rows: Array, out: Bytes, noise: Noise | None = None) -> None:
        largest = _largest(rows)
        unit = np.maximum(np.ldexp(np.ones_like(largest), np.frexp(largest)[1] - 15), _tiny(rows))
        unit = np.where(np.isfinite(largest), unit, largest)
        scaled = (rows / unit).astype(np.float32, copy=False)
        np.clip(scaled, -self._largest, self._largest, out=scaled)  # Or it might round to infinity.
        if noise is not None:
            bits = scaled.view(np.uint32)
            bits += noise[: rows.shape[1]] >> (16 - self._dropped)
            bits &= np.uint32(2**32 - 2**self._dropped)
        head, body = _split(out, rows.dtype, 1, self._dtype)
        head[:], body[:] = unit, scaled

    def decode(self, data: Bytes, out: Array) -> None:
        unit, body = _split(data, out.dtype, 1, self._dtype)
        out[:] = body
        out *= unit


class Int8(Codec):
    """The largest magnitude of every 256 values, and each value in 127ths of that."""

    _GROUP = 256

    def size(self, count: int, itemsize: int) -> int:
        return self._groups(count) * itemsize + count

    def encode(self, rows: Array, out: Bytes, noise: Noise | None = None) -> None:
        count = rows.shape[1]
        groups = self._grouped(rows)
        largest = _largest(groups)
        levels = (groups / np.where(largest == 0, 1, largest)).reshape(len(rows), -1)[:, :count]
        levels *= 127
        if noise is None:
            np.rint(levels, out=levels)
        else:
            levels += (noise[:count] + np.float32(0.5)) / 2**16
            np.floor(levels, out=levels)
        head, body = _split(out, rows.dtype, self._groups(count), np.dtype(np.int8))
        head[:], body[:] = largest[..., 0], levels

    def decode(self, data: Bytes, out: Array) -> None:
        count = out.shape[1]
        largest, body = _split(data, out.dtype, self._groups(count), np.dtype(np.int8))
        np.divide(body, 127, out=out, dtype=out.dtype)
        groups = self._grouped(out)
        groups *= largest[..., None]
        if count % self._GROUP:
            out[:] = groups.reshape(len(out), -1)[:, :count]

    def _groups(self, count: int) -> int:
        return -(-count // self._GROUP)

    def _grouped(self, rows: Array) -> Array:
        """A view, or else a copy that is padded with zeros."""
        if spare := -rows.shape[1] % self._GROUP:
            rows = np.pad(rows, ((0, 0), (0, spare)))
        return rows.reshape(len(rows), -1, self._GROUP)


class TopK(Codec):
    """The largest values of the row as they are, and then their places."""

    def __init__(self, fraction: float) -> None:
        self._fraction = fraction

    def size(self, count: int, itemsize: int) -> int:
        return self._kept(count) * (itemsize + 2)

    def encode(self, rows: Array, out: Bytes, noise: Noise | None = None) -> None:
        count = rows.shape[1]
        # A key is a magnitude whose last bits are replaced by its place, so no two are equal.
        keys = rows.view(f"u{rows.itemsize}") << 1
        keys &= ~keys.dtype.type(_LONGEST_ROW - 1)
        keys |= _PLACES[:count]
        first = count - self._kept(count)
        keys.partition(first, axis=1)
        values, places = self._fields(out, rows)
        places[:] = np.sort(keys[:, first:] & (_LONGEST_ROW - 1), axis=1)
        values[:] = rows[_row_numbers(rows), places]

    def decode(self, data: Bytes, out: Array) -> None:
        values, places = self._fields(data, out)
        out[:] = 0
        if places.max() >= out.shape[1]:
            out[places.max(axis=1) >= out.shape[1]] = np.nan
        out[_row_numbers(out), np.minimum(places, out.shape[1] - 1)] = values

    def give_back(self, rows: Array, sent: Bytes, delivered: Bytes) -> None:
        (values, places), (_, arrived) = self._fields(sent, rows), self._fields(delivered, rows)
        numbers, in_result = _row_numbers(rows), np.zeros(rows.shape, bool)
        in_result[numbers, np.minimum(arrived, rows.shape[1] - 1)] = True
        rows[numbers, places] += np.where(in_result[numbers, places], 0, values)

    def _kept(self, count: int) -> int:
        return math.ceil(count * self._fraction)

    def _fields(self, data: Bytes, like: Array) -> tuple[Array, Array]:
        return _split(data, like.dtype, self._kept(like.shape[1]), np.dtype(np.uint16))


def codec_for(compression: str, dtype: np.dtype[Any]) -> Codec | None:
    """The codec for gradients of `dtype`, or `None` if they travel as they are."""
    match compression.split(":"):
        case ["bf16"] if dtype.itemsize > 2:
            return HalfFloats("bfloat16", 7)
        case ["fp16"] if dtype.itemsize > 2:
            return HalfFloats("float16", 10)
        case ["int8"]:
            return Int8()
        case ["topk", fraction]:
            return TopK(float(fraction))
    return None


def _largest(values: Array) -> Array:
    """The largest magnitude along the last axis. As integers, magnitudes compare faster."""
    doubled = values.view(f"u{values.itemsize}") << 1
    largest: Array = doubled.max(axis=-1, keepdims=True) >> 1
    return largest.view(values.dtype)


def _tiny(values: Array) -> float:
    return float(np.finfo(values.dtype).tiny)


def _split(
    data: Bytes, head: np.dtype[Any], count: int, body: np.dtype[Any]
) -> tuple[Array, Array]:
    """Each row of `data` as `count` values of `head`, and the rest as values of `body`."""
    cut = count * head.itemsize
    return data[:, :cut].view(head), data[:, cut:].view(body)


def _row_numbers(rows: Array) -> Array:
    return np.arange(len(rows))[:, None]
