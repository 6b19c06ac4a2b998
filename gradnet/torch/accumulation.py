"""Adds up the gradients of several calls of `step`, each with its weight."""

from collections.abc import Mapping

import torch
from torch import Tensor


class WeightedSums:
    """By parameter name. The sums are in at least float32, and the means in their own dtypes."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Tensor, torch.dtype]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._sums

    def add(self, gradients: Mapping[str, Tensor], weight: float) -> None:
        for name, gradient in gradients.items():
            if name in self._sums:
                self._sums[name][0].add_(_widened(gradient), alpha=weight)
            else:
                self._sums[name] = _widened(gradient) * weight, gradient.dtype

    def take_means(self, total_weight: float) -> dict[str, Tensor]:
        sums, self._sums = self._sums, {}
        return {name: each.div_(total_weight).to(dtype) for name, (each, dtype) in sums.items()}

    def mean_with(self, name: str, gradient: Tensor, weight: float, total_weight: float) -> Tensor:
        """What `add` and `take_means` would give, to the bit. It changes nothing."""
        wide = _widened(gradient)
        total = self._sums[name][0].add(wide, alpha=weight) if name in self._sums else wide * weight
        return total.div_(total_weight).to(gradient.dtype)

    def clear(self) -> None:
        self._sums = {}


def _widened(gradient: Tensor) -> Tensor:
    return gradient.to(torch.promote_types(gradient.dtype, torch.float32))
