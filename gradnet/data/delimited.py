"""Tables from CSV and TSV files, read a batch of rows at a time."""

from array import array
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import chain, islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from gradnet.data.files import File
from gradnet.data.header import Header, find_header, records
from gradnet.data.labels import LabelReader
from gradnet.data.names import Selection, place, quoted, tidy
from gradnet.data.numbers import (
    Convention,
    Locate,
    Mark,
    Numbers,
    find_convention,
    is_missing,
    is_number,
)
from gradnet.data.table import Table
from gradnet.errors import DataError

_BATCH_CELLS = 2**13
_BLANK = " \t\n\xa0\x1a"  # The last is DOS's end-of-file mark.


class _Batch(NamedTuple):
    source: str
    names: Sequence[str]
    lines: list[int]
    rows: list[list[str]]
    blank_lines: list[int]

    def cells(self, columns: Sequence[int]) -> tuple[list[str], Locate]:
        """Those of the given columns, row after row."""

        def locate(index: int) -> tuple[str, str]:
            row, column = divmod(index, len(columns))
            name = self.names[columns[column]]
            return place(self.source, self.lines[row], name), name

        if len(columns) == 1:
            return [row[columns[0]] for row in self.rows], locate
        return list(chain.from_iterable(map(itemgetter(*columns), self.rows))), locate


def read_delimited(file: File, selection: Selection, decimal: Mark | None) -> Table:
    with file.text() as text:
        header = find_header(file.name, text, selection.named())
    columns, label = selection.apply(file.name, header.names, f"{file.name}, row {header.line}")
    groups = [columns] if label is None else [columns, [label]]
    # Data under no name would be lost without a word, unless the caller listed what it wants.
    nameless = [at for at, name in enumerate(header.names) if not name]
    must_be_empty = [] if selection.columns else sorted({*nameless} - header.index_columns)

    def convention() -> Convention:
        if decimal:
            return Convention(decimal)
        with closing(_batches(file, header, columns, must_be_empty)) as batches:
            cells = (batch.cells(group) for batch in batches for group in groups)
            return find_convention(cells, header.delimiter)

    numbers = Numbers(convention)
    reader = None if label is None else LabelReader(header.names[label], numbers)
    values = array("d")  # Grows in place, where joining batches would need twice the memory.
    blank_rows = array("q")
    with closing(_batches(file, header, columns, must_be_empty)) as batches:
        for batch in batches:
            blank_rows.extend(line for line in batch.blank_lines if line < batch.lines[-1])
            values.frombytes(numbers.many(*batch.cells(columns)).tobytes())
            if reader:
                reader.add(*batch.cells(groups[1]))
    if not values:
        raise DataError(f"{file.name} has no rows below its header in row {header.line}")
    features = np.frombuffer(values).reshape(-1, len(columns))
    names = tuple(header.names[at] for at in columns)
    return Table(file.name, names, features, reader.finish() if reader else None, blank_rows)


def _batches(
    file: File, header: Header, features: Sequence[int], must_be_empty: Sequence[int]
) -> Generator[_Batch, None, None]:
    """The rows below the header that aren't blank, each at least as wide as it."""
    width = len(header.names)
    size = max(1, _BATCH_CELLS // width)
    lines: list[int] = []
    rows: list[list[str]] = []
    blank_lines: list[int] = []
    with file.text() as text:
        below = islice(text, header.last_line, None)
        for line, last_line, row in records(file.name, below, header.delimiter, header.last_line):
            if not (row and row[0].strip(_BLANK)) and not "".join(row).strip(_BLANK):
                blank_lines.append(line)
                continue
            if len(row) != width or must_be_empty:
                _check_shape(file.name, header, line, row, must_be_empty)
            if last_line > line:
                _check_quotes(file.name, header, line, row, features)
            lines.append(line)
            rows.append(row)
            if len(rows) == size:
                yield _Batch(file.name, header.names, lines, rows, blank_lines)
                lines, rows, blank_lines = [], [], []
    if rows:
        yield _Batch(file.name, header.names, lines, rows, blank_lines)


def _check_quotes(
    source: str, header: Header, line: int, row: list[str], features: Sequence[int]
) -> None:
    """Refuse a cell of several lines if, without its quotes, each of them would be a row."""

    def is_row(cells: list[str]) -> bool:
        return len(cells) >= len(header.names) and all(
            is_number(cells[at]) or is_missing(cells[at]) for at in features
        )

    for at, (name, cell) in enumerate(zip(header.names, row, strict=False)):
        if "\n" not in cell:
            continue
        first, *inner, last = (text.split(header.delimiter) for text in cell.split("\n"))
        filled = [cells for cells in inner if "".join(cells).strip(_BLANK)]
        end = line + len(inner) + 1
        if all(map(is_row, [row[:at] + first, *filled, last + row[at + 1 :]])):
            raise DataError(
                f"{place(source, line, name)}: a quote opens here and closes in row {end}, "
                'taking in lines that look like rows; remove it, or write a lone quote as """"'
            )
        line = end


def _check_shape(
    source: str, header: Header, line: int, row: list[str], must_be_empty: Sequence[int]
) -> None:
    width = len(header.names)
    if len(row) < width:
        column = next(filter(None, header.names[len(row) :]), "")
        raise DataError(
            f"{place(source, line, column)}: the row ends before this column, "
            f"with {len(row)} of the header's {width} cells"
        )
    for at in chain(must_be_empty, range(width, len(row))):
        if row[at].strip(_BLANK):
            cure = "name the column"
            if at >= width:
                cure += f", or put quotes around a cell that holds {header.delimiter!r}"
            raise DataError(
                f"{source}, row {line}, column {at + 1}: {quoted(tidy(row[at]))} has no name "
                f"above it in the header in row {header.line}; {cure}"
            )
