"""The handwritten digits that ship with gradnet; datasets/README.md credits them."""

from pathlib import Path

import numpy as np

from gradnet.tensors.layout import Array

DIGITS = Path(__file__).parent / "datasets" / "digits.csv.gz"


def load_digits() -> tuple[Array, Array]:
    """The images, as rows of 64 values from 0 to 1, and their labels."""
    table = np.loadtxt(DIGITS, delimiter=",", dtype=np.float32)
    return table[:, :-1] / 16, table[:, -1].astype(np.int64)
