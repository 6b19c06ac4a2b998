"""The codecs under test, and a count of what a group has been given and is still owed."""

import numpy as np

from tests.support.group import step

QUANTIZERS = ["bf16", "fp16", "int8"]
CODECS = [*QUANTIZERS, "topk:0.25"]
ERROR = {"bf16": 2**-7, "fp16": 2**-10, "int8": 1 / 127}
"""The widest level of each quantizer, over the largest magnitude near it."""
RAGGED = 20_001
"""So many float32 values are two blocks and part of a third."""


async def flushed(peers, like, steps=24):
    """The sum of the results of `steps` steps of zeros: all that the residuals held."""
    zeros = [np.zeros_like(like)] * len(peers)
    results = [(await step(peers, zeros))[0].gradients for _ in range(steps)]
    return np.sum(results, axis=0, dtype=np.float64)
