"""CPU tensors and arrays on the same memory. Call these only once PyTorch has been imported."""

import sys
from typing import TYPE_CHECKING

import numpy as np

from gradnet.tensors.layout import Array, dtype_named, gradient_dtype

if TYPE_CHECKING:
    from torch import Tensor


def as_array(tensor: "Tensor") -> Array:
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtype_named("bfloat16"))
    return tensor.numpy()


def as_tensor(array: Array) -> "Tensor":
    torch, is_bfloat16 = sys.modules["torch"], gradient_dtype(array.dtype) == "bfloat16"
    tensor: Tensor = torch.from_numpy(array.view(np.int16) if is_bfloat16 else array)
    return tensor.view(torch.bfloat16) if is_bfloat16 else tensor
