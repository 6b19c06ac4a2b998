"""Hints for a user whose table holds ids, categories or gaps beside its measurements."""

import logging
import re
import shlex
from collections.abc import Mapping, Sequence

import numpy as np

from gradnet.train.data.categories import MAX_CATEGORIES
from gradnet.train.data.names import ignoring, quoted, tidy
from gradnet.train.data.numbers import is_gap, is_number
from gradnet.train.data.table import Table

log = logging.getLogger("gradnet.data")

_ID = re.compile(r"(^|[\W_])(id|index)($|[\W_])|(?-i:[a-z]I[dD]$)", re.IGNORECASE)
_FEWEST_IDS = 10


def flags_for(columns: Mapping[str, Sequence[str]], categorical: set[str]) -> list[str]:
    """The flags that the user should add to have these feature columns read.

    A column with at least as many numbers as words gets none: its words are likely typing mistakes.
    """
    flags, gaps = [], False
    for name, cells in columns.items():
        kinds = {tidy(cell) for cell in set(cells)}
        filled = {cell for cell in kinds if not is_gap(cell)}
        if name in categorical:
            gaps |= "" in kinds
        elif _ID.search(name) and sum(map(str.isdigit, filled)) == len(cells) >= _FEWEST_IDS:
            flags.append(f"--ignore {shlex.quote(name)}")
        elif 2 * sum(map(is_number, filled)) >= len(filled):
            gaps |= filled != kinds
        elif len(filled) <= min(MAX_CATEGORIES, max(3, len(cells) / 5)):
            flags.append(f"--categorical {shlex.quote(name)}")
            gaps |= "" in kinds
        else:
            flags.append(f"--ignore {shlex.quote(name)}")
    return flags + ["--fill-missing"] * gaps


def warn_of_ids(table: Table) -> None:
    """Warn of id columns: a model that learns from them scores well only on the file itself."""
    for name, values in zip(table.columns, table.features.T, strict=True):
        if (
            _ID.search(name)
            and not (values % 1).any()
            and len(np.unique(values)) == len(values) >= _FEWEST_IDS
        ):
            log.warning(
                "%s: column %s looks like an id; if it is no feature, %s",
                table.source,
                quoted(name),
                ignoring(name),
            )
