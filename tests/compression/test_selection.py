"""Top-k's choice of places, beside a plain sort."""

import numpy as np
import pytest

from gradnet.tensors.codecs import _indices_of_largest


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("count", "kept"), [(8192, 82), (8192, 256), (8192, 257), (8191, 9), (32, 1)]
)
def test_the_places_are_those_of_the_largest_magnitudes(dtype, count, kept):
    rng = np.random.default_rng(0)
    rows = rng.integers(-500, 500, (4, count)).astype(dtype)  # With ties; later places win them.
    rows[1] = 0
    rows[2, :: count // 8] = 999  # All in one column of the fold.
    expected = np.sort(np.argsort(abs(rows), axis=1, kind="stable")[:, count - kept :], axis=1)
    np.testing.assert_array_equal(_indices_of_largest(rows, kept), expected)
