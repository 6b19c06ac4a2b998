"""What the wrappers do as a group: joining cheaply, evaluating, leading, and ending."""

import re

import pytest
import torch
from torch import nn

from gradnet.torch import DiLoCo
from tests.pytorch.support import (
    Learner,
    adam,
    assert_same,
    background,
    each,
    mlp,
    train,
    train_until_in,
)
from tests.support.waiting import WAIT_SECONDS

DILOCO = {"wrap": DiLoCo, "local_steps": 2}


class Adapted(nn.Module):
    """A frozen base that every peer has, with a trained low-rank adapter."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(7)
            self.base = nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 512), nn.Linear(512, 2))
        self.base.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(512, 4, bias=False), nn.Linear(4, 512, bias=False))

    def forward(self, inputs):
        hidden = self.base[0](inputs)
        return self.base[2](self.base[1](hidden) + self.adapter(hidden))


def pulled(caplog):
    return [int(size) for size in re.findall(r"state of step \d+ \((\d+) bytes", caplog.text)]


@pytest.mark.parametrize("options", [{}, DILOCO], ids=["each", "diloco"])
def test_a_joiner_pulls_only_the_tensors_that_differ(team, learner, caplog, options):
    caplog.set_level("INFO")
    hub, b = team("b", model=Adapted, **options)
    b.train(2)
    a = learner(hub, "a", model=Adapted, seed=1, **options)
    a.model.base[2].bias.data += 1
    train_until_in(a, b, stride=2)
    torch.testing.assert_close(a.model.state_dict(), b.model.state_dict(), rtol=0, atol=0)
    trained = 3 * sum(p.nbytes for p in b.model.adapter.parameters())  # With Adam's two moments.
    assert trained <= sum(pulled(caplog)) <= 2 * trained < b.model.base[1].weight.nbytes


@pytest.mark.parametrize("options", [{}, DILOCO], ids=["each", "diloco"])
def test_a_peer_that_is_away_beyond_the_retained_steps_gets_the_final_model(
    team, monkeypatch, options
):
    monkeypatch.setattr("gradnet.protocol.peer.results.MAX_HELD_BYTES", 0)
    monkeypatch.setattr("gradnet.protocol.peer.results.JOINING_STEPS", 2)
    _, a, b = team("ab", {"retain_steps": 2}, **options)
    train([a, b], 2)
    with a.optimizer.away():
        background(lambda: b.train(20).stop()).result(WAIT_SECONDS)
    assert a.global_step == 20
    torch.testing.assert_close(a.model.state_dict(), b.model.state_dict(), rtol=0, atol=0)


def test_an_average_is_the_same_everywhere_and_no_step(team):
    def evaluate(peer):
        peer.train(2)
        with peer.optimizer.away():
            loss = torch.tensor(1.0 if peer is a else 5.0, requires_grad=True)
            means = peer.optimizer.average({"loss": loss}, weight=3 if peer is a else 1)
        return means, peer.global_step

    _, a, b = team("ab")
    assert each([a, b], evaluate) == [({"loss": 2.0}, 2)] * 2
    train([a, b], 4)
    assert_same(Learner().train(4), a, b)


def test_one_peer_leads_and_another_takes_over(team):
    _, a, b = team("ab")
    train([a, b], 1)
    assert (a.optimizer.is_leader, b.optimizer.is_leader) == (True, False)
    a.stop()
    assert b.train(3).optimizer.is_leader


@pytest.mark.parametrize("options", [{}, DILOCO], ids=["each", "diloco"])
@pytest.mark.parametrize("own_data", [False, True])
def test_peers_with_one_seed_are_named(team, caplog, options, own_data):
    train(team("ab", own_data=own_data, **options)[1:], 12)
    assert ("optimizer.seed" in caplog.text) != own_data


def with_a_temperature():
    model = mlp()
    model.register_buffer("temperature", torch.ones(()))
    return model


def test_under_the_median_no_one_peer_sets_a_float_buffer(team):
    def work(peer):
        peer.train(1).model.temperature.fill_({"a": 100, "b": 2, "c": 3}[peer.name])
        return peer.train(2).model.temperature.item()

    _, *peers = team("abc", {"aggregation": "median"}, model=with_a_temperature, inner=adam)
    assert each(peers, work) == [3] * 3
