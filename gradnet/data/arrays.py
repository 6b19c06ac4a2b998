"""NumPy arrays as features and labels. Messages count their rows from 1."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradnet.data.labels import LabelReader, Labels
from gradnet.data.names import ignoring, place, quoted
from gradnet.data.numbers import Floats, Locate, Numbers, first_unusable, unusable
from gradnet.errors import DataError

_BATCH_CELLS = 2**16


def column_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """One name for a vector; else one for each value of a row, in C order."""
    return [name] if len(shape) < 2 else [f"{name}[{index}]" for index in range(prod(shape[1:]))]


def same_length(source: str, arrays: Mapping[str, NDArray[Any]]) -> int:
    """The number of rows, which the last array sets."""
    last = list(arrays)[-1]
    rows = arrays[last].shape[:1]
    for name, values in reversed(list(arrays.items())):
        if not values.ndim or values.shape[:1] != rows:
            unlike = f", but {quoted(last)} has {rows[0]} rows" if rows else ""
            raise DataError(
                f"{source}: array {quoted(name)} has shape {values.shape}{unlike}; "
                f"if it is not part of the table, {ignoring(name)}"
            )
    if not rows[0]:
        raise DataError(f"{source} has no rows")
    return len(arrays[last])


def features_of(
    source: str, names: Sequence[str], values: NDArray[Any], out: Floats | None = None
) -> Floats:
    """A checked float64 copy of `values`, which has shape (rows, len(names))."""
    out = np.empty(values.shape) if out is None else out
    for rows, locate in _batches(source, names, len(values)):
        if values.dtype.kind not in "biuf":
            cells = _cells(values[rows])
            out[rows] = Numbers().many(cells, locate).reshape(-1, len(names))
            continue
        out[rows] = values[rows]
        if (index := first_unusable(out[rows])) is not None:
            raise unusable(locate(index)[0], str(out[rows].flat[index]))
    return out


def labels_of(source: str, name: str, values: NDArray[Any]) -> Labels:
    if values.size != len(values):
        raise DataError(
            f"{source}: the label {quoted(name)} has shape {values.shape}; give one label a row"
        )
    if values.dtype.kind in "iuf":
        return Labels(name, features_of(source, [name], values.reshape(-1, 1)).ravel() + 0.0)
    reader = LabelReader(name, Numbers())
    for rows, locate in _batches(source, [name], len(values)):
        reader.add(_cells(values[rows]), locate)
    return reader.finish()


def _cells(values: NDArray[Any]) -> list[str]:
    if values.dtype.kind == "S":
        return [cell.decode(errors="backslashreplace") for cell in values.flat]
    return ["" if cell is None else str(cell) for cell in values.flat]


def _batches(source: str, names: Sequence[str], rows: int) -> Iterator[tuple[slice, Locate]]:
    step = max(1, _BATCH_CELLS // len(names))
    for start in range(0, rows, step):

        def locate(index: int, start: int = start) -> tuple[str, str]:
            row, column = divmod(index, len(names))
            return place(source, start + row + 1, names[column]), names[column]

        yield slice(start, start + step), locate
