"""The handwritten digits that ship with gradnet; datasets/README.md credits them."""

from pathlib import Path

import numpy as np

from gradnet.train.data import Table

DIGITS = Path(__file__).parent / "datasets" / "digits.csv.gz"


def load_digits() -> Table:
    """The images, as rows of 64 values from 0 to 16, and their labels."""
    table = np.loadtxt(DIGITS, delimiter=",")
    return Table.from_arrays(table[:, :-1], table[:, -1], label="digit", source="the digits")
