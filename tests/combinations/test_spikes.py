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


@pytest.mark.parametrize("compression", ["bf16", "int8", "topk:0.01"])
async def test_gradient_clipping_cuts_a_spike_once(group, compression):
    _, peer = await group("a", compression=compression, gradient_clipping=BOUND)
    results = [await peer.aggregate(gradient) for gradient in gradients(spike=5)]
    assert [result.step for result in results if result.grad_norm > BOUND] == [6]


async def test_a_spike_of_several_steps_ends_with_them(group):
    _, peer = await group("a", compression="topk:0.01", gradient_clipping=BOUND)
    results = [await peer.aggregate(gradient) for gradient in gradients(spike=5, lasting=6)]
    assert [result.step for result in results if result.grad_norm > BOUND] == [6, 7, 8, 9, 10, 11]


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
