"""Finds DiLoCo's outer rate and momentum while the run goes on.

Both follow from one number, the *gain*: how many times as far as plain averaging the group goes
along a steady direction. After each round the gain rises if the round's gradients still pointed
along the *path*, which is the way that the weights have come of late, and falls if they pointed
back. docs/slow-networks.md has the formulas, and why the rule looks at just these things.

Only a fixed sample of each tensor is used, so time and memory hardly grow with the model. Of a
sharded tensor, each rank's sample has zeros for the others' values, and the site sums those.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradnet.tensors.layout import Array
from gradnet.tensors.torch_views import as_array
from gradnet.torch.site.cuts import Cut
from gradnet.torch.site.ranks import Site
from gradnet.torch.staging import dense_real

_SAMPLE = 2048
_LEAST_GAIN, _MOST_GAIN = 0.6, 10.0
_RESPONSE = 0.6
"""In one round, the gain changes by a factor of at most 1 plus this."""
_OVERSHOOT = 0.5
"""Gradients that point back so clearly show that the momentum has carried the weights too far."""
_MEMORY = 50
"""The path reaches back over all the rounds so far, or over about so many."""


class OuterTuner:
    """`decide` uses only what a commit holds, and arithmetic that is the same on any machine."""

    def __init__(self, site: Site | None = None) -> None:
        self.cuts: Mapping[str, Cut] = {}
        """Of those tensors that it is given in pieces."""
        self._site = site or Site()
        self._gain, self._rounds = 1.0, 0
        self._path: dict[str, Array] = {}
        self._sums: dict[str, Tensor] = {}  # Of this peer's gradients in the round.

    def add_gradient(self, name: str, gradient: Tensor, factor: float = 1.0) -> None:
        """Take in a parameter's dense gradient in a local step."""
        sample = self._sample(name, gradient)
        if (total := self._sums.get(name)) is None or total.shape != sample.shape:
            total = torch.zeros_like(sample)
        self._sums[name] = total.to(sample.device).add_(sample, alpha=factor)

    def measure(self, moves: Mapping[str, Tensor | None]) -> Array | None:
        """This peer's three products for the round. `decide` wants their means over the peers."""
        products = np.zeros(3)
        moved = {name: tensor for name, tensor in moves.items() if tensor is not None}
        samples = self._joined({name: self._sample(name, t) for name, t in moved.items()})
        for name, gradient in self._joined(self._sums).items():
            if (move := samples.get(name)) is not None and gradient.shape == move.shape:
                path = self._path_like(name, move)
                pairs = (gradient, path), (gradient, move), (move, move)
                products += [self._weight(name, moved[name]) * _dot(*pair) for pair in pairs]
        return products if products.any() and np.isfinite(products).all() else None

    def decide(
        self,
        products: Array | None,
        delta: Mapping[str, Tensor],
        rate: float | None,
        clip_factor: float = 1.0,
    ) -> tuple[float, float]:
        """The rate and momentum for the group's mean move `delta`. A given `rate` is kept.

        `clip_factor` is that by which the coordinator has scaled `delta` down.
        """
        moves = self._joined({name: self._sample(name, tensor) for name, tensor in delta.items()})
        weights = {name: self._weight(name, tensor) for name, tensor in delta.items()}
        paths = {name: self._path_like(name, move) for name, move in moves.items()}
        lengths = [
            math.sqrt(math.fsum(weights[name] * _dot(v, v) for name, v in each.items()))
            for each in (moves, paths)
        ]
        along, downhill, squared = (0.0, 0.0, 0.0) if products is None else products.tolist()
        # A mean is no longer than its terms. If `delta` is, the coordinator has summed them.
        length = min(lengths[0] / (clip_factor or 1), math.sqrt(abs(squared)))
        if 0 < (scale := abs(downhill) * length * lengths[1]) < math.inf:
            alignment = max(-1.0, min(1.0, along * squared / scale))
            factor = 1 + _RESPONSE * abs(alignment)
            if alignment < -_OVERSHOOT and self._gain > 1:  # Drop the momentum and the path.
                self._gain, self._rounds = 1.0, 0
            else:
                self._gain *= factor if alignment > 0 else 1 / factor
        self._gain = gain = max(1.0 if rate else _LEAST_GAIN, min(self._gain, _MOST_GAIN))
        kept = 1 - 1 / min(1 + self._rounds, _MEMORY)
        self._path |= {name: kept * paths[name] + gain * move for name, move in moves.items()}
        self._rounds += 1
        return self.settings(rate)

    def settings(self, rate: float | None) -> tuple[float, float]:
        """The rate and momentum as they were last decided."""
        return rate or min(self._gain, 1.0), max(0.0, 1 - 1 / self._gain)

    def begin_round(self) -> None:
        self._sums = {}

    def shared_state(self) -> dict[str, Any]:
        """What is the same on every peer."""
        path = {name: torch.from_numpy(values) for name, values in self._path.items()}
        return {"gain": self._gain, "rounds": self._rounds, "path": path}

    def state_dict(self) -> dict[str, Any]:
        sums = {name: torch.from_numpy(each) for name, each in self._joined(self._sums).items()}
        return self.shared_state() | {"gradients": sums}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Whatever `state` lacks starts afresh."""
        self._gain, self._rounds = float(state.get("gain", 1.0)), int(state.get("rounds", 0))
        self._path = {name: _on_host(tensor) for name, tensor in state.get("path", {}).items()}
        sums = {} if self._site.sharded and self._site.rank else state.get("gradients", {})
        self._sums = {name: tensor.clone() for name, tensor in sums.items()}

    def _joined(self, samples: Mapping[str, Tensor]) -> dict[str, Array]:
        return self._site.sums({name: _on_host(sample) for name, sample in samples.items()})

    def _sample(self, name: str, tensor: Tensor) -> Tensor:
        """Values from all over `tensor`, as a real vector."""
        values = dense_real(tensor)
        if cut := self.cuts.get(name):
            count, slots, places = _own_places(cut.whole_shape(values), cut, values.device)
            sample = values.new_zeros(count, dtype=torch.float32)
            return sample.index_copy_(0, slots, values[places].float())
        if values.numel() > _SAMPLE:
            values = values[_places(values.shape, values.device)]
        return values.reshape(-1).float() * (not (self._site.sharded and self._site.rank))

    def _weight(self, name: str, tensor: Tensor) -> float:
        """For how many of its values each one in the sample stands."""
        values, cut = dense_real(tensor), self.cuts.get(name)
        return max(1.0, (cut.whole_shape(values) if cut else values).numel() / _SAMPLE)

    def _path_like(self, name: str, move: Array) -> Array:
        path = self._path.get(name)
        return path if path is not None and path.shape == move.shape else np.zeros_like(move)


@lru_cache(maxsize=1024)
def _places(shape: torch.Size, device: torch.device) -> tuple[Tensor, ...]:
    """Strides near the golden section, and prime to the size, keep to no few rows or columns."""
    count = shape.numel()
    stride = count * 618_034 // 1_000_000
    while math.gcd(stride, count) > 1:
        stride += 1
    places = np.sort(np.arange(min(count, _SAMPLE), dtype=np.int64) * stride % count)
    return tuple(torch.tensor(index, device=device) for index in np.unravel_index(places, shape))


@lru_cache(maxsize=1024)
def _own_places(
    shape: torch.Size, cut: Cut, device: torch.device
) -> tuple[int, Tensor, tuple[Tensor, ...]]:
    """The sample's size, which of its values this rank gives, and their places in its piece."""
    places = list(_places(shape, device)) if shape.numel() else [torch.arange(0)] * len(shape)
    along = places[cut.dim] = places[cut.dim] - cut.own.start
    slots = ((along >= 0) & (along < len(cut.own) * cut.counts)).nonzero().flatten()
    return len(along), slots.to(device), tuple(index[slots].to(device) for index in places)


def _on_host(sample: Tensor) -> Array:
    return as_array(sample.cpu()).copy()


@np.errstate(all="ignore")
def _dot(first: Array, second: Array) -> float:
    """Not by BLAS, whose order of summing depends on the CPU."""
    return float(np.multiply(first, second, dtype=np.float64).sum())
