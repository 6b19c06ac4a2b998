"""Clipping keeps one bad batch to one step, also where error feedback holds most of it back."""

import numpy as np
import pytest
import torch

from gradnet.torch import DistributedOptimizer
from tests.support.group import noise

SIZE = 8192
BOUND = 1000
"""About ten times the norm of an ordinary gradient."""


def gradients(spike, lasting=1):
    return [noise(SIZE, step) * (1e6 if 0 <= step - spike < lasting else 1) for step in range(16)]


@pytest.mark.parametrize(
    ("compression", "lasting"), [("bf16", 1), ("int8", 1), ("topk:0.01", 1), ("topk:0.01", 6)]
)
async def test_gradient_clipping_keeps_a_spike_to_its_own_steps(group, compression, lasting):
    _, peer = await group("a", compression=compression, gradient_clipping=BOUND)
    results = [await peer.aggregate(gradient) for gradient in gradients(5, lasting)]
    assert [r.step for r in results if r.grad_norm > BOUND] == list(range(6, 6 + lasting))


def test_max_grad_norm_cuts_a_spike_once(coordinator):
    hub, model = coordinator(compression="topk:0.01"), torch.nn.Linear(SIZE, 1, bias=False)
    inner, clipped = torch.optim.SGD(model.parameters(), 0.1), []
    with DistributedOptimizer(inner, model, hub.url, max_grad_norm=BOUND) as optimizer:
        for gradient in gradients(spike=5):
            model.weight.grad = torch.from_numpy(gradient[None])
            optimizer.step()
            clipped += [optimizer.global_step] if optimizer.grad_norm > BOUND else []
    assert clipped == [6]


async def test_steady_clipping_keeps_the_residual(group):
    """Without it, topk would send the same tenth of a constant gradient for ever."""
    _, peer = await group("a", compression="topk:0.1", gradient_clipping=0.01)
    gradient = noise(SIZE)
    total = sum([(await peer.aggregate(gradient)).gradients for _ in range(60)])
    assert total @ gradient / np.linalg.norm(total) / np.linalg.norm(gradient) > 0.98
