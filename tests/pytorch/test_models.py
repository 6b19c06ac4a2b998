"""Models are taken as they come."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim

from gradnet.tensors.packing import Packed
from tests.pytorch.support import (
    Learner,
    adam,
    assert_same,
    batch,
    each,
    mlp,
    sgd,
    train,
    train_until_in,
)


def frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def shared():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
    model[2].weight = model[0].weight
    return model


def channels_last():
    images = nn.Sequential(nn.Linear(4, 18), nn.Unflatten(1, (2, 3, 3)), nn.Conv2d(2, 3, 2))
    model = nn.Sequential(*images, nn.Flatten(), nn.Linear(12, 2))
    model[2].to(memory_format=torch.channels_last)
    return model


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 2, sparse=True)

    def forward(self, inputs):
        return self.table((inputs[:, 2] * 1000).long().unique()[:1] % 50).expand(len(inputs), 2)


class Odd(nn.Module):
    """A scalar, an empty parameter, a transposed one, and complex ones behind an odd real one."""

    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.ones((), dtype=torch.float64))
        self.b = nn.Parameter(torch.randn(4, 2, dtype=torch.complex128))
        self.c = nn.Parameter(torch.randn(2, 4, dtype=torch.complex64).t())
        self.d = nn.Parameter(torch.ones(0))

    def forward(self, inputs):
        return self.a * (inputs + 0j) @ (self.b + self.c) + self.d.sum()


CASES = {
    "frozen": (frozen, partial(optim.AdamW, weight_decay=0.5)),
    "shared": (shared, adam),
    "channels_last": (channels_last, partial(adam, fused=True)),
    "bfloat16": (lambda: mlp().bfloat16(), adam),
    "state_wider_than_parameters": (lambda: mlp().bfloat16(), optim.NAdam),
    "float16": (lambda: mlp().half(), sgd),
    "float64": (lambda: mlp().double(), adam),
    "complex_and_odd_shapes": (Odd, adam),
    "sparse_adam": (Embedded, lambda parameters: optim.SparseAdam(list(parameters))),
    "sparse_adagrad": (Embedded, optim.Adagrad),
    "streamed": (partial(mlp, 20_000), partial(sgd, lr=1e-4)),
}


@pytest.mark.parametrize(("model", "inner"), CASES.values(), ids=CASES)
def test_a_founder_and_a_joiner_equal_plain_pytorch(team, learner, model, inner):
    hub, a = team("a", {"drift_steps": 2}, model=model, inner=inner)
    a.train(3)
    b = learner(hub, "b", model=model, inner=inner, seed=1)
    steps = train_until_in(b, a)
    assert_same(a, b, Learner(model=model, inner=inner).train(steps))
    assert hub.stats()["repairs"] == 0


def test_sparse_momentum_reaches_a_joiner(team, learner):
    options = {"model": Embedded, "inner": sgd, "own_data": True}
    hub, a = team("a", {"drift_steps": 2}, **options)
    a.train(5)
    b = learner(hub, "b", seed=1, **options)
    train_until_in(b, a)
    assert a.optimizer.state[a.model.table.weight]["momentum_buffer"].is_sparse
    assert_same(a, b)


def test_sparse_gradients_of_other_rows_are_merged_and_stay_sparse(team):
    def work(learner):
        rows = torch.tensor({"a": [1, 1, 2], "b": [2, 7]}[learner.name])
        learner.model.table(rows).sum().backward()
        learner.optimizer.synchronize()
        return learner.model.table.weight.grad

    for gradient in each(team("ab", model=Embedded, inner=sgd)[1:], work):
        assert gradient.indices().tolist() == [[1, 2, 7]]
        assert gradient.values()[:, 0].tolist() == [1, 1, 0.5]


def test_a_head_that_nobody_uses_stays_none_and_one_peers_is_divided_by_all_the_weight(team):
    def heads():
        return nn.ModuleDict({name: nn.Linear(4, 2) for name in ("both", "one", "nobody")})

    def work(learner):
        used, weight = {"a": (["both"], 3), "b": (["both", "one"], 1)}[learner.name]
        sum(learner.model[head](batch(size=1)).sum() for head in used).backward()
        learner.optimizer.step(weight=weight)

    _, *peers = team("ab", model=heads)
    each(peers, work)
    assert_same(*peers)
    for peer in peers:
        assert peer.model["both"].bias.grad.tolist() == [1, 1]
        assert peer.model["one"].bias.grad.tolist() == [0.25, 0.25]
        assert peer.model["nobody"].bias.grad is None
        assert peer.model["nobody"].bias not in peer.optimizer.state


def test_a_layer_that_thaws_is_trained_also_on_a_peer_that_was_away(team):
    def thaw_at_two(learner):
        learner.train(2).model.requires_grad_(True)
        return learner.train(4)

    _, a, b = team("ab", model=frozen)
    train([a, b], 1)
    with b.optimizer.away():
        thaw_at_two(a)
    assert_same(a, b, thaw_at_two(Learner(model=frozen)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_gradients_are_neither_copied_on_their_way_out_nor_back(team, monkeypatch, dtype):
    _, a = team("a", model=lambda: mlp(20_000).to(dtype))
    sent, pack = [], Packed.from_tree

    def watched(tree):
        sent.extend(array.ctypes.data for array in tree["parameters"].values())
        return pack(tree)

    monkeypatch.setattr(Packed, "from_tree", watched)
    a.backward()
    own = [parameter.grad for parameter in a.model.parameters()]
    a.optimizer.step()
    assert sent == [gradient.data_ptr() for gradient in own]
    # They lie side by side, as they were received.
    spans = sorted((p.grad.data_ptr(), p.grad.nbytes) for p in a.model.parameters())
    assert np.diff([start for start, _ in spans]).tolist() == [size for _, size in spans[:-1]]
