"""Setting rows aside to judge a model by."""

import numpy as np

from gradnet.errors import ConfigError
from gradnet.train.data.labels import FEW_CLASSES, Labels
from gradnet.train.data.table import Table

_ROWS_PER_CLASS = 5  # Whole numbers that repeat this often may be classes, however many they are.


def split(table: Table, fraction: float = 0.2, *, seed: int = 0) -> tuple[Table, Table]:
    """The training rows and the held-out rows, each in the table's order.

    Rows are held out at even intervals along the sorted labels, so each class, or each range of a
    target, gives its part. Labels that look like classes each keep a training row, so a tiny table
    may hold out none. The task has no say: peers split before they have agreed on it.
    """
    if not 0 <= fraction < 1:
        raise ConfigError(f"the held-out fraction must be at least 0 and below 1, not {fraction}")
    labels = table.labelled()
    # NumPy keeps the raw stream the same across versions, and not what `Generator` makes of it.
    noise = np.random.PCG64(seed % 2**64).random_raw(len(table) + 1)
    order = np.lexsort((noise[1:], labels.values))
    spare = np.ones(len(table), bool)
    if _look_like_classes(labels):
        spare[np.unique(labels.values[order], return_index=True)[1]] = False

    count = min(round(fraction * len(table)), len(table) - 1)
    held = np.zeros(len(table), bool)
    if count > 0:
        offset = int(noise[0]) % len(table)
        picks = (np.arange(count) * len(table) + offset) // count
        # A pick that falls on the row that its class keeps moves on to the next that is spare.
        candidates = np.flatnonzero(spare)
        moved = np.searchsorted(candidates, picks)
        held[order[candidates[moved[moved < len(candidates)]]]] = True
    return table.take(np.flatnonzero(~held)), table.take(np.flatnonzero(held))


def _look_like_classes(labels: Labels) -> bool:
    """True wherever the peers might infer classification."""
    if labels.keys:
        return True
    distinct = np.unique(labels.values)
    few = max(FEW_CLASSES, len(labels.values) / _ROWS_PER_CLASS)
    return len(distinct) <= few and not (distinct % 1).any()
