"""A journal holds a result as flat bytes, so where each tensor lies in them never changes."""

import ml_dtypes
import numpy as np

from gradnet.tensors.layout import BLOCK
from gradnet.tensors.packing import Packed
from gradnet.tensors.tree import NonGradient


def test_tensors_lie_by_dtype_then_gradients_before_buffers_then_by_path():
    tree = {
        "z": np.array([1], "f8"),
        "b": [np.array([2], ml_dtypes.bfloat16), None, np.array([3], "f2")],
        "a": NonGradient(np.array([4], "f4")),
        "c": np.array([[5, 6], [7, 8]], "f4", order="F"),
        10: np.array([9], "f4"),
        9: np.array([10], "f4"),
    }
    packed, _ = Packed.from_tree(tree)
    assert packed.read(packed.layout, 0, packed.layout.nbytes) == b"".join(
        [
            np.array([1], "<f8").tobytes(),
            np.array([10, 9, 5, 6, 7, 8, 4], "<f4").tobytes(),
            np.array([3], "<f2").tobytes(),
            b"\x00\x40",
        ]
    )
    assert BLOCK == 32768  # Checksums and codecs work on these.
