"""Feature columns that hold categories, such as a colour or a postcode."""

from collections.abc import Sequence
from typing import get_args

import numpy as np

from gradnet.data.labels import plain_spelling, text_key
from gradnet.data.names import ignoring, tidy
from gradnet.data.numbers import Floats, Locate, Mark, Numbers, number
from gradnet.errors import DataError

MAX_CATEGORIES = 256  # Each is one more input of the model, in every row.


class CategoryReader:
    """Takes one column batch by batch. Two cells are one category if they would be one class."""

    def __init__(self, numbers: Numbers, limited: bool) -> None:
        self._numbers = numbers
        self._limited = limited
        self._by_cell: dict[str, float] = {}
        self._by_key: dict[str, int] = {}

    def add(self, cells: Sequence[str], locate: Locate) -> Floats:
        """Provisional codes for the cells, and NaN for a gap."""
        for index, cell in enumerate(cells):
            if cell not in self._by_cell:
                self._by_cell[cell] = self._code(cell, *locate(index))
        return np.fromiter(map(self._by_cell.__getitem__, cells), np.float64, len(cells))

    def finish(self, codes: Floats) -> tuple[str, ...]:
        """The categories in order. All that `add` gave becomes indices into them, in place."""
        keys = sorted(self._by_key)
        ranks = np.argsort([self._by_key[key] for key in keys])
        present = ~np.isnan(codes)
        codes[present] = ranks[codes[present].astype(np.intp)]
        return tuple(keys)

    def _code(self, cell: str, where: str, column: str) -> float:
        if not tidy(cell):
            return self._numbers.gap(cell, where)
        # The file's decimal mark has no say, so that a cell is the same category in any file.
        values = [value for mark in get_args(Mark) if (value := number(cell, mark)) is not None]
        key = plain_spelling(values[0] + 0.0) if values else text_key(cell)
        code = self._by_key.setdefault(key, len(self._by_key))
        if self._limited and code == MAX_CATEGORIES:
            raise DataError(
                f"{where}: the column has more than {MAX_CATEGORIES} categories; "
                f"group the rare ones, or {ignoring(column)}"
            )
        return code
