"""What a worker trains: a model, its data and its optimizer."""

import time
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from benchmarks.pytorch.model import CONTEXT, Transformer
from benchmarks.pytorch.team import PEERS, Recipe, SleepingLayers

HELD_OUT_WINDOWS = 4096


class Task(Protocol):
    model: nn.Module
    """Takes a batch, and gives the loss."""
    optimizer: Optimizer
    scheduler: LRScheduler | None
    max_grad_norm: float | None

    def batch(self) -> Tensor:
        """This rank's next batch. It is the same under every method."""

    def held_out(self) -> Tensor:
        """This rank's share of the held-out samples."""


class TextTask(Task):
    """A GPT on the text in the file `path`."""

    def __init__(self, recipe: Recipe, path: str, rank: int) -> None:
        self._rank, self._size = rank, recipe.batch
        self._rng = np.random.default_rng([recipe.seed, rank])
        with np.load(path) as texts:
            training, held_out = (torch.from_numpy(texts[p]) for p in ("training", "held_out"))
        self._training = training.unfold(0, CONTEXT + 1, 1)
        windows = held_out.unfold(0, CONTEXT + 1, CONTEXT)
        self._held_out = windows[:: -(-len(windows) // HELD_OUT_WINDOWS)]

        torch.manual_seed(recipe.seed)
        self.model = Transformer(recipe.width, recipe.layers)
        sample = self._training[: recipe.batch].long()
        self.model(sample).backward()  # Warms up, untimed.
        self.model.zero_grad()

        self.optimizer = AdamW(
            self.model.parameters(),
            recipe.lr,
            betas=(0.9, 0.95),
            weight_decay=recipe.weight_decay,
            fused=True,
        )
        self.scheduler = LambdaLR(self.optimizer, lambda step: schedule(step, recipe.steps))
        self.max_grad_norm = 1.0

    def batch(self) -> Tensor:
        starts = self._rng.integers(len(self._training), size=self._size)
        return self._training[torch.from_numpy(starts)].long()

    def held_out(self) -> Tensor:
        return self._held_out[self._rank :: PEERS][: len(self._held_out) // PEERS].long()


class SleepingTask(Task):
    """Square layers that learn to reverse a random vector, two vectors at a time, by plain SGD."""

    def __init__(self, layers: SleepingLayers, rank: int) -> None:
        torch.manual_seed(0)
        self.model = _SleepingModel(layers)
        self.optimizer = SGD(self.model.parameters(), lr=0.02)
        self.scheduler = self.max_grad_norm = None
        self._width, self._generator = layers.width, torch.Generator().manual_seed(1 + rank)
        self._held_out = self.batch()

    def batch(self) -> Tensor:
        return torch.randn(2, self._width, generator=self._generator)

    def held_out(self) -> Tensor:
        return self._held_out


class _SleepingModel(nn.Module):
    """Each layer's gradient exists only after that layer's share of the backward pass's sleep."""

    def __init__(self, layers: SleepingLayers) -> None:
        super().__init__()
        width, count = layers.width, layers.depth
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(count))
        self._sleeps = layers.forward_seconds / count, layers.backward_seconds / count

    def forward(self, vectors: Tensor) -> Tensor:
        x = vectors
        for layer in self.layers:
            x = x + torch.tanh(layer(x))
            if self.training:
                x = _Sleep.apply(x, *self._sleeps)  # type: ignore[no-untyped-call]
        return nn.functional.mse_loss(x, vectors.flip(1))


class _Sleep(torch.autograd.Function):
    """The identity, which takes time and no CPU, as waiting for an accelerator does."""

    @staticmethod
    def forward(context: Any, x: Tensor, forward_seconds: float, backward_seconds: float) -> Tensor:
        context.seconds = backward_seconds
        time.sleep(forward_seconds)
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        time.sleep(context.seconds)
        return gradient, None, None


def schedule(step: int, steps: int) -> float:
    """The share of the peak learning rate."""
    warmup = max(1, steps // 20)
    return min((step + 1) / warmup, (steps - step) / (steps - warmup))
