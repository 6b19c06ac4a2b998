"""DiLoCo's default outer step speeds up a slow run, and holds back a fast one."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn

from gradnet.torch import DiLoCo
from gradnet.torch.outer_tuner import OuterTuner
from tests.pytorch.support import Learner, batch, each, loss_of, mlp, train

H, ROUNDS = 5, 20
OPTIONS = {"wrap": DiLoCo, "local_steps": H, "own_data": True}


def held_out_loss(learner):
    return loss_of(learner.model, batch("held out", size=2000)).item()


def test_a_low_inner_rate_gets_momentum_and_a_high_one_gets_none(team):
    def final(rate, **outer):
        inner = partial(torch.optim.Adam, lr=rate)
        _, *peers = team("ab", inner=inner, **OPTIONS, **outer)
        train(peers, ROUNDS * H)
        alone = Learner(inner=inner, own_data=True).train(ROUNDS * H)
        return held_out_loss(peers[0]) / held_out_loss(alone), peers[0].optimizer.outer_settings[1]

    (slow, high_momentum), (fast, low_momentum) = final(0.0005), final(0.3)
    assert slow < 0.5
    assert high_momentum > 0.6
    assert fast < 1
    assert low_momentum < 0.3
    assert final(0.3, outer_momentum=0.9)[0] > 1


def test_a_run_that_overshoots_an_easy_goal_drops_its_momentum(team):
    options = {"model": partial(nn.Linear, 4, 2), "inner": partial(torch.optim.SGD, lr=0.03)}
    _, *peers = team("ab", **OPTIONS, **options)
    alone, momenta = Learner(own_data=True, **options), []
    for end in range(H, (ROUNDS + 1) * H, H):
        train(peers, end)
        momenta.append(peers[0].optimizer.outer_settings[1])
    assert any(before > 0.6 and after == 0 for before, after in pairwise(momenta))
    assert held_out_loss(peers[0]) < held_out_loss(alone.train(ROUNDS * H))


def test_the_coordinators_clipping_is_not_taken_for_a_clearer_signal():
    first, second = {"w": torch.tensor([1.0, 0])}, {"w": torch.tensor([0.6, 0.8])}
    tuner = OuterTuner()
    decided(tuner, first, first)
    tuner.begin_round()
    tuner.add_gradient("w", second["w"])
    settings = tuner.decide(tuner.measure(second), {"w": second["w"] / 8}, None, 1 / 8)
    assert settings == pytest.approx((1, 1 - 1 / 1.36))


def settings_of(team, sign=1, scaler=None, **options):
    """Those of one peer after three rounds."""
    _, a = team("a", **OPTIONS, **options)
    while a.global_step < 3 * H:
        loss = sign * loss_of(a.model, batch(a.global_step))
        (scaler.scale(loss) if scaler else loss).backward()
        if scaler:
            scaler.step(a.optimizer)
            scaler.update()
        else:
            a.optimizer.step()
        a.optimizer.zero_grad()
    return a.optimizer.outer_settings


def test_neither_a_loss_scale_nor_maximizing_changes_the_decision(team):
    plain = settings_of(team)
    assert 0.1 < plain[1] < 0.89
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
    assert settings_of(team, scaler=scaler) == plain
    assert settings_of(team, -1, inner=partial(torch.optim.Adam, lr=0.01, maximize=True)) == plain


@pytest.mark.parametrize("compression", ["int4", "topk:0.1"])
def test_peers_decide_alike_on_sampled_tensors_under_a_codec(team, compression):
    hub, *peers = team(
        "abc",
        {"compression": compression, "drift_steps": 1},
        **OPTIONS,
        model=partial(mlp, 3000),
        inner=partial(torch.optim.Adam, lr=1e-5),
    )
    ((_, momentum),) = set(each(peers, lambda peer: peer.train(4 * H).optimizer.outer_settings))
    assert momentum > 0.3
    assert hub.stats()["repairs"] == 0


def decided(tuner, gradient, move):
    tuner.begin_round()
    for name, tensor in gradient.items():
        tuner.add_gradient(name, tensor)
    return tuner.decide(tuner.measure(move), move, None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_sample_speaks_for_its_whole_tensor(dtype):
    """A quarter of the large tensor's columns turn back, and so does all of the small tensor."""
    first = {"large": torch.ones(512, 1024, dtype=dtype).T, "small": torch.ones(2000, dtype=dtype)}
    second = {"large": first["large"].clone(), "small": -first["small"]}
    second["large"][:, ::4] = -1
    tuner = OuterTuner()
    assert decided(tuner, first, first) == (1, 0)
    assert decided(tuner, second, second) == pytest.approx((1, 1 - 1 / 1.3), abs=0.03)
    assert max(map(len, tuner.shared_state()["path"].values())) == 2048


@pytest.mark.parametrize("value", [0.0, 1e38, float("inf")])
def test_gradients_that_say_nothing_leave_the_gain_as_it_is(value):
    tuner, move = OuterTuner(), {"w": torch.ones(4)}
    decided(tuner, move, move)
    tuner.begin_round()
    for _ in range(4):
        tuner.add_gradient("w", torch.full((4,), value))
    assert tuner.decide(tuner.measure(move), move, None) == (1, 0)


def test_a_model_with_only_sparse_gradients_is_averaged_plainly(coordinator):
    model = nn.Embedding(5, 2, sparse=True)
    inner = torch.optim.SGD(model.parameters(), 0.125)
    nn.init.zeros_(model.weight)
    with DiLoCo(inner, model, coordinator().url, local_steps=2) as optimizer:
        for _ in range(8):
            model(torch.tensor([1])).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert model.weight[1].tolist() == [-1, -1]
