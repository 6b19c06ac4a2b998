"""NumPy arrays as features and labels. Messages count their rows from 1."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradnet.errors import DataError
from gradnet.train.data.categories import CategoryReader
from gradnet.train.data.labels import LabelReader, Labels
from gradnet.train.data.names import Selection, ignoring, place, quoted
from gradnet.train.data.numbers import Floats, Locate, Numbers, unusable, unusable_among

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
    source: str,
    names: Sequence[str],
    values: NDArray[Any],
    numbers: Numbers,
    out: Floats | None = None,
) -> Floats:
    """A checked float64 copy of `values`, which has shape (rows, len(names))."""
    out = np.empty(values.shape) if out is None else out
    for rows, locate in _batches(source, names, len(values)):
        if values.dtype.kind not in "biuf":
            cells = _cells(values[rows])
            out[rows] = numbers.many(cells, locate).reshape(-1, len(names))
            continue
        out[rows] = values[rows]
        for index in unusable_among(out[rows]):
            if not np.isnan(value := out[rows].flat[index]):
                raise unusable(locate(index)[0], str(value))
            numbers.gap("nan", locate(index)[0])
    return out


def categories_of(
    source: str, name: str, values: NDArray[Any], reader: CategoryReader, out: Floats
) -> tuple[str, ...]:
    """The categories of one column, with each row's index into them put in `out`."""
    for rows, locate in _batches(source, [name], len(values)):
        cells = _cells(values[rows])
        if values.dtype.kind == "f":
            cells = ["" if cell == "nan" else cell for cell in cells]
        out[rows] = reader.add(cells, locate)
    return reader.finish(out)


def labels_of(source: str, name: str, values: NDArray[Any]) -> Labels:
    if values.size != len(values):
        raise DataError(
            f"{source}: the label {quoted(name)} has shape {values.shape}; give one label a row"
        )
    if values.dtype.kind in "iuf":
        numbers = values.astype(np.float64).ravel() + 0.0
        if faults := unusable_among(numbers):
            raise unusable(place(source, faults[0] + 1, name), str(numbers[faults[0]]))
        return Labels(name, numbers)
    reader = LabelReader(name, Numbers(Selection()))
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
