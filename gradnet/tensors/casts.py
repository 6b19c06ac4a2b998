"""Conversions between float32 and the 16-bit dtypes, with the bits that `astype` gives.

NumPy and ml_dtypes convert one value at a time, and NumPy takes up to 25 times as long again for a
float16 that is subnormal, as small gradients are. These functions use operations that NumPy
vectorizes. No result depends on whether the CPU flushes subnormal numbers to zero.
"""

import math
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gradnet.tensors.layout import Array, gradient_dtype

_CACHED_VALUES = 64 * 1024  # With their temporaries, this many stay within a core's cache.

_FLOAT32 = np.dtype(np.float32)
_INFINITIES: dict[str | None, int] = {"float16": 0x7C00, "bfloat16": 0x7F80}
_FLOAT16_OVERFLOW = 65520.0  # The least value that rounds to infinity.
_EXPONENT = np.uint32(0x7F800000)
_LEAST_FLOAT16_EXPONENT = np.float32(2.0**-14).view(np.uint32)


def convert(values: Array, out: Array) -> None:
    """`out[...] = values`, for two arrays of one shape that don't overlap."""
    kernel = _kernel(values.dtype, out.dtype)
    if not (kernel and values.size >= kernel.least_values and _has_rows(values) and _has_rows(out)):
        out[...] = values
    elif values.size <= kernel.most_values:
        kernel.convert(values, out)
    else:
        for rows in cached_slices(values, kernel.most_values):
            kernel.convert(values[rows], out[rows])


def converted(values: Array, dtype: np.dtype[Any]) -> Array:
    """`values.astype(dtype, copy=False)`."""
    if values.dtype == dtype:
        return values
    out = np.empty_like(values, dtype)
    convert(values, out)
    return out


def widened(values: Array) -> Array:
    """`values` in at least float32. They are copied only if they have 16 bits."""
    return values if values.itemsize >= 4 else converted(values, _FLOAT32)


def all_finite(values: Array) -> bool:
    """`np.isfinite(values).all()`, which for 16 bits would convert each value."""
    if infinity := _INFINITIES.get(gradient_dtype(values.dtype)):
        return bool((values.view(np.uint16) & 0x7FFF).max(initial=0) < infinity)
    return bool(np.isfinite(values).all())


def cached_slices(values: Array, most: int = _CACHED_VALUES) -> Iterator[slice]:
    """Slices of the first axis, each of one row or else of at `most` so many values."""
    step = max(1, most * len(values) // max(1, values.size))
    return (slice(start, start + step) for start in range(0, len(values), step))


def _has_rows(values: Array) -> bool:
    """Whether the last axis is contiguous, and long enough to be worth a vector loop."""
    return values.strides[-1] == values.itemsize and values.shape[-1] >= 64


class _Kernel(NamedTuple):
    convert: Callable[[Array, Array], None]
    least_values: int
    """For fewer values, its calls cost more than they save."""
    most_values: int
    """For more values, its temporaries leave the cache."""


@cache
def _kernel(source: np.dtype[Any], target: np.dtype[Any]) -> _Kernel | None:
    kernels: dict[tuple[str | None, str | None], _Kernel] = {
        ("bfloat16", "float32"): _Kernel(_from_bfloat16, 2**13, _CACHED_VALUES),
        ("float32", "bfloat16"): _Kernel(_to_bfloat16, 2**14, _CACHED_VALUES),
        ("float16", "float32"): _Kernel(_from_float16, 2**9, _CACHED_VALUES // 2),
        ("float32", "float16"): _Kernel(_to_float16, 2**11, _CACHED_VALUES // 2),
    }
    names = gradient_dtype(source), gradient_dtype(target)
    return kernels.get(names) if sys.byteorder == "little" else None


def _from_bfloat16(values: Array, out: Array) -> None:
    """A bfloat16 is the upper half of a float32.

    Written as 32 bits but two bytes late, each value fills its own upper half and clears the lower
    half of the next. That saves a pass for shifting.
    """
    bits, halves = values.view(np.uint16), out.view(np.uint16)
    halves[..., 1:-1].view(np.uint32)[...] = bits[..., :-1]
    halves[..., 0], halves[..., -1] = 0, bits[..., -1]


def _to_bfloat16(values: Array, out: Array) -> None:
    """The upper half, and one more if the lower is above 0x8000, or is that and the upper odd."""
    if math.isnan(values.max()):
        out[...] = values
        return
    halves, upper = values.view(np.uint16), out.view(np.uint16)
    upper[..., :-1] = halves[..., 1:-1].view(np.uint32)  # The reverse of `_from_bfloat16`.
    upper[..., -1] = halves[..., -1]
    lower = values.view(np.uint32).astype(np.uint16)
    lower |= upper & 1
    upper += (lower > 0x8000).view(np.uint8)


def _from_float16(values: Array, out: Array) -> None:
    _all_float16().take(values.view(np.uint16), out=out, mode="wrap")  # "raise" would copy `out`.


@cache
def _all_float16() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _to_float16(values: Array, out: Array) -> None:
    """Let the CPU round each magnitude, by adding a number whose last bit is the float16's unit.

    That number's exponent is 13 more than the magnitude's, or than that of the least normal
    float16. The sum's lowest bits then count the units, to which the exponent is added.
    """
    magnitudes = np.abs(values)
    if not magnitudes.max() < _FLOAT16_OVERFLOW:
        out[...] = values
        return
    bits = magnitudes.view(np.uint32)
    addends = bits & _EXPONENT
    addends.clip(_LEAST_FLOAT16_EXPONENT, _EXPONENT, out=addends)
    # The exponent of the sum is 126 too large. Modulo 2**16, these 2048 units take that off.
    addends += (13 << 23) + 2048
    magnitudes += addends.view(np.float32)
    bits += np.right_shift(bits, 13, out=addends)
    signs = np.right_shift(values.view(np.uint32), 16, out=addends)
    signs &= 0x8000
    bits += signs
    out.view(np.uint16)[...] = bits
