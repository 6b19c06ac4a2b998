from functools import partial

import pytest
import torch
from torch import nn

from tests.pytorch.support import (
    Learner,
    assert_same,
    batch,
    each,
    mlp,
    normed,
    train,
    train_until_in,
)

BATCHES = {"a": batch("a", size=3), "b": 5 * batch("b", size=9)}


def with_buffers(**buffers):
    model = mlp()
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model


@pytest.mark.parametrize("width", [8, 10_000], ids=["inline", "streamed"])
@pytest.mark.parametrize("aggregation", ["fedavg", "mean", "sum", "weighted_mean"])
def test_batch_norms_statistics_take_the_weighted_mean_outside_norm_and_clipping(
    team, aggregation, width
):
    model = partial(normed, width)
    settings = {"aggregation": aggregation, "gradient_clipping": 1e-3}
    _, a, b = team("ab", settings, model=model, max_grad_norm=1e-4)
    each([a, b], lambda peer: peer.step(BATCHES[peer.name]))
    assert_same(a, b)

    alone = [Learner(model=model), Learner(model=model)]
    for learner, inputs in zip(alone, BATCHES.values(), strict=True):
        learner.backward(inputs)
    for name in ("running_mean", "running_var"):
        first, second = (getattr(learner.model[1], name).double() for learner in alone)
        torch.testing.assert_close(getattr(a.model[1], name), ((first + 3 * second) / 4).float())
    torch.testing.assert_close(a.model[1].num_batches_tracked, torch.tensor(1))

    factors = {"fedavg": (0.25, 0.75), "sum": (1, 1)}.get(aggregation, (0.5, 0.5))
    pairs = zip(*(learner.model.parameters() for learner in alone), strict=True)
    total = torch.cat([(factors[0] * p.grad + factors[1] * q.grad).flatten() for p, q in pairs])
    assert a.optimizer.grad_norm == pytest.approx(total.double().norm().item(), rel=1e-5)


def test_a_peer_that_was_away_gets_the_groups_statistics_and_loses_its_own(team):
    _, a, b = team("ab", model=normed, own_data=True)
    train([a, b], 2)
    with b.optimizer.away():
        b.model(batch("evaluation"))
        a.train(5)
    assert b.global_step == 5
    assert_same(a, b)


def test_integer_and_boolean_buffers_take_the_senior_contributors_value_exactly(team):
    def work(peer):
        peer.model.count += 2**60 + ord(peer.name)
        peer.model.seen = torch.tensor([peer.name == "a", peer.name == "b"])
        peer.step()

    def model():
        return with_buffers(count=torch.tensor(0), seen=torch.zeros(2, dtype=torch.bool))

    _, a, b = team("ab", model=model)
    each([a, b], work)
    assert_same(a, b)
    assert (b.model.count.item(), b.model.seen.tolist()) == (2**60 + ord("a"), [True, False])


def test_constant_buffers_cost_no_bytes_whatever_they_hold(team):
    def masked():
        return with_buffers(
            mask=torch.full((300, 300), -torch.inf).triu(1),
            unset=torch.full((9,), torch.nan),
            places=torch.arange(300).expand(300, 300),
        )

    received = []
    for model in (mlp, masked):
        hub, a = team("a", {"drift_steps": 1}, model=model)
        assert_same(a.train(3), Learner(model=model).train(3))
        received.append(hub.stats()["bytes_received"])
    assert received[0] == received[1] > 0


def test_a_buffer_that_is_not_persistent_stays_each_peers_own(team):
    def model():
        made = mlp()
        made.register_buffer("cache", torch.zeros(1), persistent=False)
        return made

    _, a, b = team("ab", model=model)
    a.model.cache += 1
    train([a, b], 1)
    assert (a.model.cache.item(), b.model.cache.item()) == (1, 0)


class Observer(nn.Module):
    """Keeps ranges as quantization does: one begins at infinity, and one without a shape."""

    def __init__(self):
        super().__init__()
        self.register_buffer("least", torch.tensor(torch.inf))
        self.register_buffer("most", torch.empty(0))

    def forward(self, inputs):
        self.least.copy_(torch.minimum(self.least, inputs.min()))
        self.most.resize_(inputs.shape[1]).copy_(inputs.amax(0))
        return inputs


def test_buffers_that_begin_at_infinity_or_empty_are_kept_equal(team, learner):
    def model():
        return nn.Sequential(Observer(), mlp())

    hub, a, b = team("ab", model=model)
    train([a, b], 3)
    b.stop()
    c = learner(hub, "c", model=model)
    steps = train_until_in(c, a)
    assert_same(a, c, Learner(model=model).train(steps))


def test_a_peer_whose_buffer_turns_nan_is_left_out_and_mended(team):
    _, a, b = team("ab", model=normed)
    train([a, b], 1)
    a.model[1].running_var.fill_(torch.nan)
    train([a, b], 3)
    assert_same(a, b, Learner(model=normed).train(3))


def test_a_nan_batch_does_not_spoil_the_statistics_of_those_accumulated_with_it(team):
    _, a = team("a", model=normed, accumulation_steps=2)
    a.step(batch() * torch.nan)
    a.step()
    plain = Learner(model=normed).train(1)
    plain.model[1].num_batches_tracked += 1
    assert_same(a, plain)
