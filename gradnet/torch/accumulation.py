"""Gradients of several batches, weighted by their samples, on the devices where they arise."""

from collections.abc import Mapping

import torch
from torch import Tensor


class WeightedSum:
    def __init__(self) -> None:
        self._sums: dict[str, tuple[Tensor, torch.dtype]] = {}

    def add(self, gradients: Mapping[str, Tensor], weight: float) -> None:
        for name, gradient in gradients.items():
            if name not in self._sums:
                wide = torch.promote_types(gradient.dtype, torch.float32)
                zeros = torch.zeros(gradient.shape, dtype=wide, device=gradient.device)
                self._sums[name] = (zeros, gradient.dtype)
            total = self._sums[name][0]
            total.add_(gradient.to(total.dtype), alpha=weight)

    def flush(self, weight: float) -> dict[str, Tensor]:
        """The means, given the sum of the weights."""
        sums, self._sums = self._sums, {}
        return {name: total.div_(weight).to(dtype) for name, (total, dtype) in sums.items()}

    def clear(self) -> None:
        self._sums = {}
