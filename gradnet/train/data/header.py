"""Finds the delimiter and the header among the first lines of a text file."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from gradnet.errors import DataError
from gradnet.train.data.names import name_key, tidy
from gradnet.train.data.numbers import is_gap, is_missing, is_number, number

_DELIMITERS = "\t;,|"  # In a tie the first wins: a comma may be part of a number.
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 2**17
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[\s,;]*', re.IGNORECASE)
_PANDAS_INDEX = re.compile(r"unnamed: 0(\.\d+)?", re.IGNORECASE)


class TableHeader(NamedTuple):
    delimiter: str
    line: int
    last_line: int
    names: list[str]  # "" for a column that has none.
    index_columns: set[int]  # The columns that only number or name the rows.
    row_cells: int  # The cells in the shortest sampled row, with empty ones at its end.


class _Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]  # Tidied, without empty ones at the end.
    length: int  # The number of cells, with those empty ones.

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def records(
    source: str, lines: Iterable[str], delimiter: str, skipped: int = 0
) -> Iterator[tuple[int, int, list[str]]]:
    """Each record's first line, last line and cells, where `skipped` lines came before."""
    ended = False

    def end() -> Iterator[str]:
        nonlocal ended
        ended = True
        yield from ()

    reader = csv.reader(chain(lines, end()), delimiter=delimiter, skipinitialspace=True)
    last = skipped
    try:
        for cells in reader:
            if ended:  # The parser looked for more of this record, and there was none.
                raise DataError(f"{source}, row {last + 1}, column {len(cells)}: unclosed quote")
            first, last = last + 1, skipped + reader.line_num
            yield first, last, cells
    except csv.Error as error:
        raise DataError(f"{source}, row {last + 1}: {error}; is a quote left open?") from None


def find_header(source: str, text: Iterable[str], named: set[str]) -> TableHeader:
    """`named` has the `name_key` of each column that the user has named."""
    lines = _sample(text)
    if not lines:
        raise DataError(f"{source} is empty")
    hint = _EXCEL_HINT.fullmatch(lines[0])
    delimiters = _DELIMITERS
    if hint and hint[1] != '"':
        delimiters, lines[0] = hint[1], ""
    candidates = [_Candidate(source, lines, delimiter, named) for delimiter in delimiters]
    if not (candidates := [each for each in candidates if each.rows]):
        for _ in records(source, lines, delimiters[0]):  # Raises if a quote is the cause.
            pass
        raise DataError(f"{source} is empty")
    return max(candidates, key=_Candidate.score).header()


def _sample(text: Iterable[str]) -> list[str]:
    lines: list[str] = []
    filled = characters = 0
    for line in text:
        lines.append(line)
        if line.strip(' \n"' + _DELIMITERS):
            filled += 1
            characters += len(line)
        if filled >= _SAMPLE_LINES or (filled >= 12 and characters >= _SAMPLE_CHARACTERS):
            break
    return lines if filled else []


class _Candidate:
    """The first lines, split with one candidate delimiter. The best `score` wins."""

    def __init__(self, source: str, lines: Sequence[str], delimiter: str, named: set[str]) -> None:
        self._source = source
        self._delimiter = delimiter
        self._named = named
        self.rows: list[_Row] = []
        with suppress(DataError):  # The sample may end within quotes.
            for first, last, raw in records(source, lines, delimiter):
                cells = [tidy(cell) for cell in raw]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    self.rows.append(_Row(first, last, cells, len(raw)))
        if self.rows:
            tail = self.rows[len(self.rows) // 2 :]
            counts = Counter(row.filled for row in tail)
            self._width = max(counts, key=lambda width: (counts[width], width))
            self._data_row = self._find_data_row()
            self._header_row = self._find_header_row()

    def score(self) -> tuple[int, bool, float, int]:
        row = self.rows[self._header_row]
        cells = [cell for row in self.rows[-3:] for cell in row.cells]
        # Numbers count for a delimiter. Cells that still hold another delimiter count against it.
        unsplit = sum(not set(cell).isdisjoint(";|") for cell in cells)
        tidiness = (sum(map(is_number, cells)) - unsplit) / len(cells)
        fits = len(row.cells) > 1 or self._width == 1
        return self._names_found(row), fits, tidiness, len(row.cells)

    def header(self) -> TableHeader:
        row, below = self.rows[self._header_row], self.rows[self._header_row + 1 :]
        if self._header_row == self._data_row and not self._unlike_data(row, below):
            raise DataError(
                f"{self._source}, row {row.line}: expected a header, but column 1 starts with "
                f"{row.cells[0][:40]!r} and the row looks like data; add a row of column names"
            )
        names = _names(row)
        index_columns = {at for at, name in enumerate(names) if _PANDAS_INDEX.fullmatch(name)}
        index_columns -= {at for at in index_columns if name_key(names[at]) in self._named}
        if not names[0] and not any(_is_fraction(row.cells[0]) for row in below):
            index_columns.add(0)
        names = ["" if at in index_columns else name for at, name in enumerate(names)]
        cells = max(len(names), min((each.length for each in below), default=0))
        return TableHeader(self._delimiter, row.line, row.last_line, names, index_columns, cells)

    def _find_data_row(self) -> int:
        """The first full row with a number, unless the row after it has none."""
        numeric = [any(map(is_number, row.cells)) for row in self.rows] + [True]
        for at, row in enumerate(self.rows):
            if row.filled >= self._width and numeric[at] and numeric[at + 1]:
                return at
        return len(self.rows)

    def _find_header_row(self) -> int:
        """The row with the most expected names, or else the last full row above the data."""
        last = min(self._data_row, len(self.rows) - 1)
        candidates = [at for at in range(last + 1) if not self._holds_name_as_value(at)]

        def fullness(at: int) -> int:
            cells = self.rows[at].cells
            return min(self.rows[at].filled + (not cells[0]), self._width)

        titles = [at for at in candidates if 2 * fullness(at) <= self._width]
        others = [at for at in candidates if at not in titles] or titles
        above = [at for at in reversed(others) if at < self._data_row]
        best = max(above + others, key=lambda at: (self._names_found(self.rows[at]), fullness(at)))
        if (late := self._header_below_numbers(best)) is not None:
            return late
        if self._names_found(self.rows[best]):
            return best
        if self._data_row == len(self.rows):  # No numbers tell the header from the rest.
            return max(others, key=fullness)
        return max(above, key=fullness, default=self._data_row)

    def _header_below_numbers(self, rival: int) -> int | None:
        """A row with more expected names than `rival`, below title rows that looked like data."""
        if (hits := self._names_found(self.rows[rival])) == len(self._named):
            return None
        headed = rival < self._data_row and self.rows[rival].filled >= self._width
        for at in range(self._data_row + 1, len(self.rows) - 1):
            row, below = self.rows[at], self.rows[at + 1 :]
            if self._names_found(row) <= hits or self._holds_name_as_value(at):
                continue
            named = {i for i, name in enumerate(_names(row)) if name_key(name) in self._named}
            over_numbers = {
                i
                for i, cell in enumerate(row.cells)
                if not (is_number(cell) or is_missing(cell)) and _all_numbers(_column(below, i))
            }
            # A class that is spelt like the label recurs in its column, or has text below it.
            recurs = any(row.cells[i] in _column(below, i) for i in named)
            if not recurs and (over_numbers & named if headed else over_numbers):
                return at
        return None

    def _holds_name_as_value(self, at: int) -> bool:
        """Whether a row is data, although one of its cells is spelt like an expected name."""
        row, below = self.rows[at], self.rows[at + 1 :]
        if self._names_found(row) != 1:
            return False
        headers = [
            above
            for above in self.rows[:at]
            if above.filled >= max(self._width, 2) and not any(map(is_number, above.cells))
        ]
        if not headers:
            return False
        if any(map(self._names_found, headers)) and any(
            cell and is_gap(cell) for cell in row.cells
        ):
            return True
        words = {
            i: cell for i, cell in enumerate(row.cells) if not (is_number(cell) or is_gap(cell))
        }
        if any(_all_numbers(_column(below, i)) for i in words):
            return False
        recurs = any(cell in _column(below, i) for i, cell in words.items())
        return recurs or len(words) < len(row.cells)

    def _names_found(self, row: _Row) -> int:
        return len(self._named.intersection(map(name_key, _names(row))))

    def _unlike_data(self, row: _Row, below: Sequence[_Row]) -> bool:
        """Whether a row with numbers is a header nonetheless, as a row of years may be."""
        numbers = [cell for cell in row.cells if is_number(cell)]
        if len(numbers) > 2 and numbers == [str(count) for count in range(len(numbers))]:
            return True  # What pandas calls unnamed columns.
        for at, cell in enumerate(row.cells):
            column = _column(below, at)
            word = cell and not is_number(cell) and cell not in column
            if word and (_all_numbers(column) or name_key(cell) in self._named):
                return True
        return len(self._named) > 1 and self._names_found(row) == len(self._named)


def _names(row: _Row) -> list[str]:
    """Without the comment sign that `numpy.savetxt` puts before a header."""
    return [row.cells[0].removeprefix("# "), *row.cells[1:]]


def _column(rows: Sequence[_Row], at: int) -> list[str]:
    return [row.cells[at] for row in rows if at < len(row.cells)]


def _all_numbers(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if not is_gap(cell)]
    return bool(filled) and all(map(is_number, filled))


def _is_fraction(cell: str) -> bool:
    value = number(cell, "," if "," in cell else ".")
    return value is not None and not value.is_integer()
