"""Tables from CSV and TSV files, read a batch of rows at a time."""

import shlex
from array import array
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from gradnet.errors import DataError
from gradnet.train.data.categories import CategoryReader
from gradnet.train.data.files import DataFile
from gradnet.train.data.header import TableHeader, find_header, records
from gradnet.train.data.hints import flags_for
from gradnet.train.data.labels import LabelReader
from gradnet.train.data.names import Selection, place, quoted, tidy
from gradnet.train.data.numbers import (
    CellError,
    Convention,
    Locate,
    Mark,
    NumberParser,
    find_convention,
    is_gap,
    is_number,
)
from gradnet.train.data.table import Table

_BATCH_CELLS = 2**13
_SURVEYED_BATCHES = 16
_BLANK = " \t\n\xa0\x1a"  # The last is DOS's end-of-file mark.


class _RowBatch(NamedTuple):
    source: str
    names: Sequence[str]
    lines: list[int]
    rows: list[list[str]]
    blank_lines: list[int]

    def cells(self, columns: Sequence[int]) -> tuple[list[str], Locate]:
        """The cells of the given columns, row after row."""

        def locate(index: int) -> tuple[str, str]:
            row, column = divmod(index, len(columns))
            name = self.names[columns[column]]
            return place(self.source, self.lines[row], name), name

        if len(columns) == 1:
            return [row[columns[0]] for row in self.rows], locate
        return list(chain.from_iterable(map(itemgetter(*columns), self.rows))), locate


class _Columns(NamedTuple):
    """Positions in the header."""

    features: list[int]
    categorical: list[int]
    label: int | None
    must_be_empty: list[int]
    optional_tail: range
    """The columns after the last one that must have a value."""

    @property
    def numeric(self) -> list[int]:
        return [at for at in self.features if at not in self.categorical]


def read_delimited(file: DataFile, selection: Selection, decimal: Mark | None) -> Table:
    with file.text() as text:
        header = find_header(file.name, text, selection.named())
    columns = _columns(file.name, header, selection)
    try:
        return _read(file, header, columns, selection, decimal)
    except CellError as error:
        # Other columns probably need flags too. Name them all, to spare the user a try for each.
        flags = [] if selection.columns else _suggest_flags(file, header, columns)
        if selection.fill_missing:
            flags = [flag for flag in flags if flag != "--fill-missing"]
        if len(flags) < 2:
            raise
        added, named = " ".join(flags), {shlex.split(flag)[-1] for flag in flags}
        if error.text_in is not None and error.text_in not in named:
            raise DataError(f"{error}; for the table's other cells, add: {added}") from None
        advice = f"to read the table with its columns as they are, add: {added}"
        raise DataError(f"{error.problem}; {advice}") from None


def _columns(source: str, header: TableHeader, selection: Selection) -> _Columns:
    features, label = selection.apply(source, header.names, f"{source}, row {header.line}")
    among = selection.categories_among(source, [header.names[at] for at in features])
    # A column without a name would be dropped silently, so it must be empty, or else unwanted.
    nameless = {at for at, name in enumerate(header.names) if not name}
    must_be_empty = [] if selection.columns else sorted(nameless - header.index_columns)
    last_needed = max(
        [-1 if label is None else label, *([] if selection.fill_missing else features)]
    )
    optional_tail = range(last_needed + 1, len(header.names))
    return _Columns(features, [features[at] for at in among], label, must_be_empty, optional_tail)


def _read(
    file: DataFile,
    header: TableHeader,
    columns: _Columns,
    selection: Selection,
    decimal: Mark | None,
) -> Table:
    numeric, label = columns.numeric, columns.label

    def convention() -> Convention:
        if decimal:
            return Convention(decimal)
        groups = [group for group in (numeric, [] if label is None else [label]) if group]
        with closing(_batches(file, header, columns)) as batches:
            cells = (batch.cells(group) for batch in batches for group in groups)
            return find_convention(cells, header.delimiter)

    numbers = NumberParser(selection, convention)
    labels = None if label is None else LabelReader(header.names[label], numbers)
    readers = {at: CategoryReader(numbers, not selection.columns) for at in columns.categorical}
    places = {at: place for place, at in enumerate(columns.features)}
    is_numeric = np.isin(columns.features, numeric)
    values = array("d")  # Grows in place, where joining batches would need twice the memory.
    blank_rows = array("q")
    with closing(_batches(file, header, columns)) as batches:
        for batch in batches:
            blank_rows.extend(line for line in batch.blank_lines if line < batch.lines[-1])
            block = np.empty((len(batch.rows), len(places)))
            if numeric:
                block[:, is_numeric] = numbers.many(*batch.cells(numeric)).reshape(len(block), -1)
            for at, reader in readers.items():
                block[:, places[at]] = reader.add(*batch.cells([at]))
            values.frombytes(block.tobytes())
            if labels and label is not None:
                labels.add(*batch.cells([label]))
    if not values:
        raise DataError(f"{file.name} has no rows below its header in row {header.line}")
    features = np.frombuffer(values).reshape(-1, len(places))
    return Table(
        file.name,
        tuple(header.names[at] for at in columns.features),
        features,
        labels.finish() if labels else None,
        {places[at]: reader.finish(features[:, places[at]]) for at, reader in readers.items()},
        blank_rows,
    )


def _suggest_flags(file: DataFile, header: TableHeader, columns: _Columns) -> list[str]:
    """The flags that the first rows need."""
    rows: list[list[str]] = []
    with suppress(DataError), closing(_batches(file, header, columns)) as batches:
        for batch in islice(batches, _SURVEYED_BATCHES):
            rows += batch.rows
    cells = {header.names[at]: [row[at] for row in rows] for at in columns.features}
    return flags_for(cells, {header.names[at] for at in columns.categorical})


def _batches(
    file: DataFile, header: TableHeader, columns: _Columns
) -> Generator[_RowBatch, None, None]:
    """The rows below the header, without blank ones. Each is at least as wide as the header."""
    width, numeric = len(header.names), columns.numeric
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
            if len(row) != width or columns.must_be_empty:
                _check_shape(file.name, header, line, row, columns)
            if last_line > line:
                _check_quotes(file.name, header, line, row, numeric)
            lines.append(line)
            rows.append(row)
            if len(rows) == size:
                yield _RowBatch(file.name, header.names, lines, rows, blank_lines)
                lines, rows, blank_lines = [], [], []
    if rows:
        yield _RowBatch(file.name, header.names, lines, rows, blank_lines)


def _check_quotes(
    source: str, header: TableHeader, line: int, row: list[str], numeric: Sequence[int]
) -> None:
    """Refuse a cell of several lines if, without its quotes, each of them would be a row."""

    def is_row(cells: list[str]) -> bool:
        return len(cells) >= len(header.names) and all(
            is_number(cells[at]) or is_gap(cells[at]) for at in numeric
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
    source: str, header: TableHeader, line: int, row: list[str], columns: _Columns
) -> None:
    width = len(header.names)
    if len(row) < width:
        column = next(filter(None, header.names[len(row) :]), "")
        raise DataError(
            f"{place(source, line, column)}: the row ends before this column, "
            f"with {len(row)} of the header's {width} cells"
        )
    for at in chain(columns.must_be_empty, range(width, len(row))):
        if row[at].strip(_BLANK):
            advice = "name the column"
            if at >= width:
                advice += f", or put quotes around a cell that holds {header.delimiter!r}"
            raise DataError(
                f"{source}, row {line}, column {at + 1}: {quoted(tidy(row[at]))} has no name "
                f"above it in the header in row {header.line}; {advice}"
            )
    # A stray delimiter shifts a row's cells. If the last was empty, only the row's length shows it.
    if len(row) > header.row_cells and any(row[at].strip(_BLANK) for at in columns.optional_tail):
        raise DataError(
            f"{source}, row {line} has {len(row)} cells where other rows have {header.row_cells}, "
            f"so its cells may have moved; put quotes around a cell that holds "
            f"{header.delimiter!r}, or remove the one at the row's end"
        )
