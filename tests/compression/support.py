"""The codecs under test."""

QUANTIZERS = ["bf16", "fp16", "int8", "int4"]
CODECS = [*QUANTIZERS, "topk:0.25"]
ERROR = {"bf16": 2**-7, "fp16": 2**-10, "int8": 1 / 127, "int4": 1 / 7}
"""The widest level of each quantizer, over the largest magnitude near it."""
RAGGED = 20_001
"""So many float32 values are two blocks and part of a third."""
