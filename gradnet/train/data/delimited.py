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
from gradnet.train.data.header import find_header, records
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
_MARKS: dict[str, Mark] = {"point": ".", "comma": ","}


class _RowBatch(NamedTuple):
    rows: list[list[str]]
    lines: list[int]  # The line on which each row starts.
    blank_lines: list[int]


def read_delimited(file: DataFile, selection: Selection) -> Table:
    reader = _Reader(file, selection)
    try:
        return reader.read()
    except CellError as error:
        # Other columns probably need flags too. Name them all, to spare the user a try for each.
        flags = [] if selection.columns else reader.suggest_flags()
        if selection.fill_missing:
            flags = [flag for flag in flags if flag != "--fill-missing"]
        if len(flags) < 2:
            raise
        added, named = " ".join(flags), {shlex.split(flag)[-1] for flag in flags}
        if error.text_in is not None and error.text_in not in named:
            raise DataError(f"{error}; for the table's other cells, add: {added}") from None
        advice = f"to read the table with its columns as they are, add: {added}"
        raise DataError(f"{error.problem}; {advice}") from None


class _Reader:
    """Reads one file. Making a reader finds the header; columns are positions in that header."""

    def __init__(self, file: DataFile, selection: Selection) -> None:
        self._file = file
        self._selection = selection
        with file.text() as text:
            self._header = header = find_header(file.name, text, selection.named())
        self._names = names = header.names
        features, label = selection.apply(file.name, names, f"{file.name}, row {header.line}")
        self._features, self._label = features, label
        among = selection.categories_among(file.name, [names[at] for at in features])
        self._categorical = [features[at] for at in among]
        self._numeric = [at for at in features if at not in self._categorical]
        # A column without a name would be dropped silently, so it must be empty, or else unwanted.
        nameless = {at for at, name in enumerate(names) if not name}
        self._must_be_empty = [] if selection.columns else sorted(nameless - header.index_columns)
        required = [-1 if label is None else label, *([] if selection.fill_missing else features)]
        self._optional_tail = range(max(required) + 1, len(names))

    def read(self) -> Table:
        source, numeric, label = self._file.name, self._numeric, self._label
        numbers = NumberParser(self._selection, self._find_convention)
        labels = None if label is None else LabelReader(self._names[label], numbers)
        readers = {at: CategoryReader(numbers) for at in self._categorical}
        places = {at: place for place, at in enumerate(self._features)}
        is_numeric = np.isin(self._features, numeric)
        values = array("d")  # Grows in place, where joining batches would need twice the memory.
        blank_rows = array("q")
        with closing(self._batches()) as batches:
            for batch in batches:
                blank_rows.extend(line for line in batch.blank_lines if line < batch.lines[-1])
                block = np.empty((len(batch.rows), len(places)))
                if numeric:
                    parsed = numbers.many(*self._cells(batch, numeric))
                    block[:, is_numeric] = parsed.reshape(len(block), -1)
                for at, reader in readers.items():
                    block[:, places[at]] = reader.add(*self._cells(batch, [at]))
                values.frombytes(block.tobytes())
                if labels and label is not None:
                    labels.add(*self._cells(batch, [label]))
        if not values:
            raise DataError(f"{source} has no rows below its header in row {self._header.line}")
        features = np.frombuffer(values).reshape(-1, len(places))
        return Table(
            source,
            tuple(self._names[at] for at in self._features),
            features,
            labels.finish() if labels else None,
            {places[at]: reader.finish(features[:, places[at]]) for at, reader in readers.items()},
            blank_rows,
        )

    def _find_convention(self) -> Convention:
        if self._selection.decimal:
            return Convention(_MARKS[self._selection.decimal])
        groups = [self._numeric, [] if self._label is None else [self._label]]
        with closing(self._batches()) as batches:
            cells = (self._cells(batch, group) for batch in batches for group in groups if group)
            return find_convention(cells, self._header.delimiter)

    def suggest_flags(self) -> list[str]:
        """The flags that the first rows need."""
        rows: list[list[str]] = []
        with suppress(DataError), closing(self._batches()) as batches:
            for batch in islice(batches, _SURVEYED_BATCHES):
                rows += batch.rows
        cells = {self._names[at]: [row[at] for row in rows] for at in self._features}
        return flags_for(cells, {self._names[at] for at in self._categorical})

    def _batches(self) -> Generator[_RowBatch, None, None]:
        """The rows below the header, without blank ones. Each is at least as wide as the header."""
        width, skipped = len(self._names), self._header.last_line
        size = max(1, _BATCH_CELLS // width)
        batch = _RowBatch([], [], [])
        with self._file.text() as text:
            below, delimiter = islice(text, skipped, None), self._header.delimiter
            for line, last_line, row in records(self._file.name, below, delimiter, skipped):
                if not (row and row[0].strip(_BLANK)) and not "".join(row).strip(_BLANK):
                    batch.blank_lines.append(line)
                    continue
                if len(row) != width or self._must_be_empty:
                    self._check_shape(line, row)
                if last_line > line:
                    self._check_quotes(line, row)
                batch.lines.append(line)
                batch.rows.append(row)
                if len(batch.rows) == size:
                    yield batch
                    batch = _RowBatch([], [], [])
        if batch.rows:
            yield batch

    def _cells(self, batch: _RowBatch, columns: Sequence[int]) -> tuple[list[str], Locate]:
        """The cells of the given columns, row after row."""

        def locate(index: int) -> tuple[str, str]:
            row, column = divmod(index, len(columns))
            name = self._names[columns[column]]
            return place(self._file.name, batch.lines[row], name), name

        if len(columns) == 1:
            return [row[columns[0]] for row in batch.rows], locate
        return list(chain.from_iterable(map(itemgetter(*columns), batch.rows))), locate

    def _check_quotes(self, line: int, row: list[str]) -> None:
        """Refuse a cell of several lines if, without its quotes, each of them would be a row."""

        def is_row(cells: list[str]) -> bool:
            return len(cells) >= len(self._names) and all(
                is_number(cells[at]) or is_gap(cells[at]) for at in self._numeric
            )

        for at, (name, cell) in enumerate(zip(self._names, row, strict=False)):
            if "\n" not in cell:
                continue
            first, *inner, last = (text.split(self._header.delimiter) for text in cell.split("\n"))
            filled = [cells for cells in inner if "".join(cells).strip(_BLANK)]
            end = line + len(inner) + 1
            if all(map(is_row, [row[:at] + first, *filled, last + row[at + 1 :]])):
                where = place(self._file.name, line, name)
                raise DataError(
                    f"{where}: a quote opens here and closes in row {end}, "
                    'taking in lines that look like rows; remove it, or write a lone quote as """"'
                )
            line = end

    def _check_shape(self, line: int, row: list[str]) -> None:
        source, header, width = self._file.name, self._header, len(self._names)
        if len(row) < width:
            column = next(filter(None, self._names[len(row) :]), "")
            raise DataError(
                f"{place(source, line, column)}: the row ends before this column, "
                f"with {len(row)} of the header's {width} cells"
            )
        for at in chain(self._must_be_empty, range(width, len(row))):
            if row[at].strip(_BLANK):
                advice = "name the column"
                if at >= width:
                    advice += f", or put quotes around a cell that holds {header.delimiter!r}"
                raise DataError(
                    f"{source}, row {line}, column {at + 1}: {quoted(tidy(row[at]))} has no name "
                    f"above it in the header in row {header.line}; {advice}"
                )
        # A stray delimiter shifts the cells. If the last was empty, only the row's length shows it.
        if len(row) > header.row_cells and any(row[at].strip(_BLANK) for at in self._optional_tail):
            raise DataError(
                f"{source}, row {line} has {len(row)} cells where other rows have "
                f"{header.row_cells}, so its cells may have moved; put quotes around a cell that "
                f"holds {header.delimiter!r}, or remove the one at the row's end"
            )
