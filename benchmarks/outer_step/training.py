"""DiLoCo in one process: all the peers of several groups, each group with its own outer step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.outer_step.tasks import Task
from gradnet.torch.outer_tuner import OuterTuner

Outer = tuple[float, float] | None
"""The outer rate and momentum. `None` is the default, which finds them."""
_MOST_PEERS = 8


class Setting(NamedTuple):
    peers: int
    rate: int
    """Which of the task's inner rates."""
    rounds: int
    local_steps: int
    decays: bool
    """The inner rate rises over the first twentieth of the steps, and then falls to 0."""

    def schedule(self, step: int) -> float:
        steps = self.rounds * self.local_steps
        return min((step + 1) / (steps / 20), (steps - step) / (steps * 0.95)) if self.decays else 1


class _Flat:
    """Weights as the rows of one matrix, so that one optimizer steps all copies."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        self.initial = torch.cat([tensor.flatten() for tensor in weights.values()])
        self._shapes = {name: tensor.shape for name, tensor in weights.items()}

    def named(self, rows: Tensor) -> dict[str, Tensor]:
        parts = rows.split_with_sizes([shape.numel() for shape in self._shapes.values()], -1)
        pairs = zip(self._shapes.items(), parts, strict=True)
        return {name: part.view(*rows.shape[:-1], *shape) for (name, shape), part in pairs}


def batches_of(task: Task, setting: Setting) -> Tensor:
    """By peer and step. A peer's batches don't depend on how many others there are."""
    steps = setting.rounds * setting.local_steps
    return torch.randint(task.samples, (_MOST_PEERS, steps, task.batch))[: setting.peers]


def train(task: Task, setting: Setting, outers: Sequence[Outer], seed: int) -> list[float]:
    """Each group's held-out loss at the end. All have the same first weights and batches."""
    torch.manual_seed(seed)
    flat, batches = _Flat(task.initial()), batches_of(task, setting)
    anchors = flat.initial.repeat(len(outers), 1)
    momenta, tuners = torch.zeros_like(anchors), [OuterTuner() for _ in outers]
    weights = anchors.repeat_interleave(setting.peers, 0).requires_grad_()
    inner = task.optimizer([weights], task.rates[setting.rate])
    for first in range(0, setting.rounds * setting.local_steps, setting.local_steps):
        sums = torch.zeros_like(weights)
        for step in range(first, first + setting.local_steps):
            inner.param_groups[0]["lr"] = task.rates[setting.rate] * setting.schedule(step)
            losses = task.losses(flat.named(weights), batches[:, step].repeat(len(outers), 1))
            (weights.grad,) = torch.autograd.grad(losses.sum(), weights)
            if None in outers:
                sums += weights.grad
            inner.step()
        with torch.no_grad():
            ends, gradients = (each.split(setting.peers) for each in (weights, sums))  # type: ignore[no-untyped-call]
            for group, outer in enumerate(outers):
                moves = anchors[group] - ends[group]
                rate, beta = outer or _decide(tuners[group], flat, gradients[group], moves)
                momenta[group] = beta * momenta[group] + (delta := moves.mean(0))
                anchors[group] -= rate * (delta + beta * momenta[group])
            weights.copy_(anchors.repeat_interleave(setting.peers, 0))
    with torch.no_grad():
        final = [task.losses(flat.named(anchor[None]), task.held_out[None]) for anchor in anchors]
    return torch.cat(final).nan_to_num(torch.inf, torch.inf).tolist()


def _decide(tuner: OuterTuner, flat: _Flat, sums: Tensor, moves: Tensor) -> tuple[float, float]:
    total = np.zeros(3)
    for gradient, move in zip(sums, moves, strict=True):
        for name, tensor in flat.named(gradient).items():
            tuner.add_gradient(name, tensor)
        if (products := tuner.measure(flat.named(move))) is not None:
            total += products
        tuner.begin_round()
    return tuner.decide(total / len(moves), flat.named(moves.mean(0)), None)
