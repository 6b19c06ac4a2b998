"""A hash of a small sample of a gradient, by which equal gradients are noticed."""

import math

import numpy as np
import xxhash

from gradnet.tensors.packing import Packed

_TENSORS = 16
_VALUES_PER_TENSOR = 256


def fingerprint_of(gradient: Packed) -> int | None:
    """`None` if the sample is all zeros, since unlike batches may give that too."""
    layout, digest, non_zero = gradient.layout, xxhash.xxh3_64(), False
    spans = [span for span in layout.spans if not layout.specs[span.tensor].non_gradient]
    for span in spans[:: math.ceil(len(spans) / _TENSORS) or 1]:
        for view in gradient.views(layout, span.start, span.stop):
            values = np.frombuffer(view, span.dtype)
            # With an odd stride the sample doesn't keep to a few columns of a matrix.
            sample = values[:: len(values) // _VALUES_PER_TENSOR | 1]
            digest.update(sample.tobytes())
            non_zero = non_zero or bool(sample.any())
    return digest.intdigest() if non_zero else None
