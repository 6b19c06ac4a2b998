"""A state in a few numbers, by which two peers can tell how far theirs are apart.

Each floating-point entry gives its norm and three random projections. Between two states, a
projection differs by about the norm of their difference. Everything else, including the
positions of NaN and infinity, must be equal and is hashed.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import xxhash

from gradnet.tensors.casts import all_finite, widened
from gradnet.tensors.layout import Array
from gradnet.tensors.state import JAX_ARRAYS, FlatState, dtype_name, encoded

_PROJECTIONS = 3
_PERIOD = 8191
_ROWS = 64  # This many periods at a time, so that a conversion needs little memory.
_HALF_PRECISION_SLACK = 100.0


def sketch_of(flat: FlatState) -> tuple[int, int, bytes, list[str]]:
    """A hash of all, a hash of what must match exactly, the numbers, and their entries' names."""
    # By name, so that the order in which a dict was filled doesn't count.
    entries = sorted(zip(flat.names, flat.arrays, strict=True), key=lambda entry: entry[0])
    specs = [(name, dtype_name(array), array.shape) for name, array in entries]
    exact, rigid = xxhash.xxh3_64(), xxhash.xxh3_64(encoded((_plain(flat.outline), specs)))
    rows, names = [], []
    for name, array in entries:
        values = np.ascontiguousarray(array).reshape(-1)
        if values.dtype.kind == "c":
            values = values.view(values.real.dtype)
        if _is_floating(values.dtype):
            exact.update(values.view(np.uint8).data)
            rows.append(_numbers(values, rigid.update))
            names.append(name)
        elif values.itemsize:
            rigid.update(values.view(np.uint8).data)
    exact.update(rigid.digest())
    return exact.intdigest(), rigid.intdigest(), np.array(rows, "<f8").tobytes(), names


def non_finite_in(flat: FlatState) -> int:
    """How many entries hold NaN or infinity."""
    floats = (array for array in flat.arrays if _is_floating(array.dtype))
    with np.errstate(all="ignore"):
        return sum(not all_finite(array) for array in floats)


def first_difference(ours: bytes, theirs: bytes, tolerance: float) -> int | None:
    """The first entry that differs by more than `tolerance` times its norm."""
    width = 1 + _PROJECTIONS
    a, b = (
        np.frombuffer(values, "<f8", len(values) // (8 * width) * width).reshape(-1, width)
        for values in (ours, theirs)
    )
    with np.errstate(all="ignore"):
        allowed = tolerance * np.minimum(a[:, :1], b[:, :1])
        alike = (np.abs(a - b) <= allowed) | (a == b) | (np.isnan(a) & np.isnan(b))
    # The norm is only the yardstick, unless one side's isn't finite.
    alike[:, 0] |= np.isfinite(a[:, 0]) & np.isfinite(b[:, 0])
    differing = np.flatnonzero(~alike.all(axis=1))
    return int(differing[0]) if len(differing) else None


def _is_floating(dtype: np.dtype[Any]) -> bool:
    """To NumPy, most of ml_dtypes' floats and integers are of the kind "V"."""
    return dtype.kind in "fc" or (dtype.kind == "V" and "float" in dtype.type.__name__)


def _plain(outline: Any) -> Any:
    """The outline, with dicts in a fixed order and without the arrays' indices."""
    if not isinstance(outline, list) or isinstance(outline[1], str):
        return outline
    kind, content = outline
    if isinstance(content, int):
        return "array" if kind in JAX_ARRAYS else kind
    if kind in ("list", "tuple"):
        return [kind, [_plain(item) for item in content]]
    return ["dict", sorted(encoded([_plain(key), _plain(value)]) for key, value in content)]


def _numbers(values: Array, must_match: Callable[[bytes], None]) -> list[float]:
    directions, squares, total = _directions(), 0.0, np.zeros(_PROJECTIONS)
    with np.errstate(all="ignore"):
        for start in range(0, len(values), _ROWS * _PERIOD):
            part = widened(values[start : start + _ROWS * _PERIOD]).astype(np.float64)
            if not np.isfinite(squared := part @ part):  # A mask of -inf mustn't hide the rest.
                kinds = [np.isnan(part), np.isposinf(part), np.isneginf(part)]
                if np.any(kinds):
                    must_match(np.packbits(kinds).tobytes())
                part = np.nan_to_num(part, nan=0.0, posinf=0.0, neginf=0.0)
                squared = part @ part
            whole = len(part) // _PERIOD * _PERIOD
            rest = part[whole:] @ directions[: len(part) - whole]
            rows = np.vstack([part[:whole].reshape(-1, _PERIOD) @ directions, rest])
            # Each period has its own factors, or a change that repeats could cancel out.
            first = start // _PERIOD
            factors = directions[(np.arange(first, first + len(rows)) * 31 + 17) % _PERIOD]
            total += (rows * factors).sum(axis=0)
            squares += float(squared)
    slack = _HALF_PRECISION_SLACK if values.itemsize < 4 else 1.0
    return [squares**0.5 * slack, *total]


@cache
def _directions() -> Array:
    """Random factors near ±1. `RandomState` gives the same ones in every version of NumPy."""
    random = np.random.RandomState(0)
    shape = (_PERIOD, _PROJECTIONS)
    factors: Array = random.uniform(0.75, 1.25, shape) * random.choice([-1.0, 1.0], shape)
    return factors
