from functools import partial

import pytest
import torch
from torch import nn

from gradnet import ConfigError, StateError
from gradnet.torch.extra_state import extra_state_of, load_extra_state
from tests.pytorch.support import (
    Learner,
    assert_same,
    batch,
    each,
    loss_of,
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


class Queue(nn.Module):
    """Keeps its last inputs, as MoCo does. With `decay` every entry changes, as in a codebook."""

    def __init__(self, length=64, decay=1.0):
        super().__init__()
        self.decay = decay
        self.register_buffer("entries", torch.ones(4, length))
        self.register_buffer("place", torch.zeros(()))

    def forward(self, inputs):
        places = (int(self.place) + torch.arange(len(inputs))) % self.entries.shape[1]
        self.entries.mul_(self.decay)[:, places] = inputs.T
        self.place += len(inputs)
        return inputs


QUEUES = {"small": (64, 1.0), "few_changes": (100_000, 1.0), "large": (100_001, 0.9)}
SMALL_MESSAGES = {"max_message_bytes": 2**20, "drift_steps": 2}


def queued(length, decay):
    return nn.Sequential(Queue(length, decay), mlp())


@pytest.mark.parametrize("queue", QUEUES.values(), ids=QUEUES)
def test_a_buffer_that_is_no_statistic_takes_the_senior_peers_value(team, queue):
    def work(learner, steps):
        for step in steps:
            learner.step(batch(step, learner.name, size={"a": 3, "b": 7, "c": 1}[learner.name]))

    model = partial(queued, *queue)
    hub, a, b, c = team("abc", SMALL_MESSAGES, model=model)
    each([a, b, c], partial(work, steps=range(3)))
    a.stop()
    each([b, c], partial(work, steps=range(3, 6)))
    assert_same(b, c)

    plain = Learner(name="a", model=model)
    work(plain, range(3))
    plain.name = "b"
    work(plain, range(3, 6))
    torch.testing.assert_close(c.model[0].state_dict(), plain.model[0].state_dict(), rtol=0, atol=0)
    assert hub.stats()["repairs"] == 0


class Late(nn.Module):
    """Fills one buffer that was `None`, and registers another, when it first sees data."""

    def __init__(self):
        super().__init__()
        self.register_buffer("first", None)

    def forward(self, inputs):
        if self.first is None:
            self.first = inputs.mean(0)
            self.register_buffer("seen", torch.tensor(0))
        self.seen += len(inputs)
        return inputs - self.first


class Shifted(nn.Module):
    """Its gradient is a plain sum, which TorchScript's optimizer can't round differently."""

    def __init__(self):
        super().__init__()
        self.norm, self.shift = nn.BatchNorm1d(4, affine=False), nn.Parameter(torch.randn(2))

    def forward(self, inputs):
        return self.norm(inputs)[:, :2] + self.shift


MODELS = {
    "large": partial(queued, *QUEUES["large"]),
    "late": lambda: nn.Sequential(Late(), mlp()),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)),
    "scripted": lambda: torch.jit.script(Shifted()),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_buffers_survive_an_absence_and_reach_a_joiner(team, learner, model):
    hub, a, b = team("ab", SMALL_MESSAGES, model=model)
    train([a, b], 2)
    with b.optimizer.away():
        a.train(4).stop()
    c = learner(hub, "c", model=model, seed=1)
    steps = train_until_in(c, b)
    assert_same(b, c, Learner(model=model).train(steps))
    assert hub.stats()["repairs"] == 0


def test_buffers_that_are_filled_later_take_one_peers_value(team):
    _, a, b = team("ab", model=MODELS["late"])
    each([a, b], lambda peer: peer.step(BATCHES[peer.name]))
    assert_same(a, b)
    assert (b.model[0].seen, b.model[0].first.tolist()) == (3, BATCHES["a"].mean(0).tolist())


def test_a_large_buffer_that_cannot_win_a_vote_is_refused(team):
    def drawn():
        return torch.randint(1000, (100_000,))

    def counting():
        model = mlp()
        model.register_buffer("counts", drawn())
        model.register_forward_hook(lambda module, *_: setattr(module, "counts", drawn()))
        return model

    _, *peers = team("abc", {"aggregation": "median"}, model=counting, own_data=True)
    with pytest.raises(ConfigError, match="persistent=False"):
        train(peers, 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_one_peers_checkpoint_resumes_a_scripted_model(team, tmp_path):
    model = MODELS["scripted"]
    team("a", model=model)[1].train(3).save(tmp_path / "saved")
    _, a, b = team("ab", model=model, seed=1)
    b.load(tmp_path / "saved", order=("optimizer", "model"))
    train([a, b], 5)
    assert_same(a, b, Learner(model=model).train(5))


def test_the_statistics_of_a_layer_that_is_added_later_are_averaged_too(team):
    def work(learner):
        learner.train(1).model.append(nn.BatchNorm1d(2, momentum=1.0))
        learner.optimizer.add_param_group({"params": learner.model[3].parameters()})
        learner.train(3).backward(BATCHES[learner.name])
        own = learner.model[3].running_mean.clone()
        learner.optimizer.step()
        return own

    _, a, b = team("ab")
    first, second = each([a, b], work)
    assert_same(a, b)
    torch.testing.assert_close(a.model[3].running_mean, (first + second) / 2)


def test_buffers_that_are_loaded_in_training_outlast_a_skipped_step(team):
    def work(learner):
        learner.train(1).model.load_state_dict({"scale": torch.tensor(0.25)}, strict=False)
        learner.step(batch() * torch.nan)
        return learner.train(3).model.scale

    _, *peers = team("ab", model=lambda: with_buffers(scale=torch.tensor(1.0)))
    assert each(peers, work) == [0.25, 0.25]


def test_a_graph_that_holds_a_buffer_outlasts_a_step(team):
    def work(learner):
        learner.model.scale += ord(learner.name)
        outside = torch.ones((), requires_grad=True)
        kept = outside * learner.model.scale
        loss_of(learner.model, batch()).backward()
        learner.optimizer.step()
        kept.backward()
        return outside.grad

    _, *peers = team("ab", model=lambda: with_buffers(scale=torch.tensor(0.0)))
    assert each(peers, work) == [ord("a")] * 2


class Noted(nn.Linear):
    def __init__(self, notes=None):
        super().__init__(4, 2)
        self.notes = notes

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


def test_a_modules_extra_state_reaches_a_joiner(team, learner):
    hub, a = team("a", model=Noted)
    a.train(1).model.notes = {"labels": ["cat"], "scale": torch.tensor(2.0)}
    train_until_in(b := learner(hub, "b", model=Noted), a)
    assert b.model.notes == a.model.notes


def test_extra_state_that_cannot_be_sent_is_refused_only_if_it_differs():
    sent = extra_state_of(Noted({1, 2}))
    load_extra_state(Noted({1, 2}), sent)
    with pytest.raises(StateError, match="get_extra_state"):
        load_extra_state(Noted({1}), sent)


class _Forwarding(nn.Module):
    """As PEFT's models do, it hands unknown attributes on to its body."""

    def __init__(self):
        super().__init__()
        self.body, self.norm = torch.compile(nn.Linear(4, 2), backend="eager"), nn.BatchNorm1d(2)

    def __getattr__(self, name):
        return getattr(self.body, name) if name == "_orig_mod" else super().__getattr__(name)

    def forward(self, inputs):
        return self.norm(self.body(inputs))


def test_a_model_around_a_compiled_part_shares_its_own_buffers(team):
    _, a, b = team("ab", model=_Forwarding, own_data=True)
    train([a, b], 2)
    assert_same(a, b)
