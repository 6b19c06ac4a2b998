"""What a loop does to `.grad` before `step` gives DDP's result, or an error that names the cure."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from gradnet import ConfigError
from gradnet.torch import DiLoCo
from tests.pytorch.support import Learner, assert_close, assert_same, batch, each, loss_of, mlp, sgd


def for_each(edit):
    return lambda parameters: [edit(parameter) for parameter in parameters]


def replace(parameter):
    parameter.grad = parameter.grad.sign()


EDITS = {
    "norm": partial(clip_grad_norm_, max_norm=0.01),
    "value": partial(clip_grad_value_, clip_value=0.01),
    "data": for_each(lambda p: p.grad.data.clamp_(-0.01, 0.01)),
    "data_scaled": for_each(lambda p: p.grad.data.mul_(0.3)),
    "replaced": for_each(replace),
    "one_tensor": lambda parameters: list(parameters)[-1].grad.mul_(0.5),
}
HARMLESS = {
    "halved": for_each(lambda p: p.grad.div_(2)),
    "measured": partial(clip_grad_norm_, max_norm=torch.inf),
    "dropped": lambda parameters: setattr(next(parameters), "grad", None),
    "zeroed": lambda parameters: next(parameters).grad.zero_(),
}


def edited_steps(peer, edit, steps=1):
    for _ in range(steps):
        peer.backward(batch(0))
        edit(peer.model.parameters())
        peer.optimizer.step()
        peer.optimizer.zero_grad()
    return peer


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_change_is_refused_before_anything_is_sent(team, edit):
    hub, a = team("a")
    with pytest.raises(ConfigError, match="max_grad_norm="):
        edited_steps(a, edit)
    assert not hub.get("/steps")
    a.optimizer.zero_grad()
    assert_same(a.train(2), Learner().train(2))


@pytest.mark.parametrize(
    "options", [{"edit_local_grads": True}, {"wrap": DiLoCo, "local_steps": 9}]
)
def test_a_change_that_is_meant_is_kept(team, options):
    _, a = team("a", **options)
    assert_same(edited_steps(a, EDITS["norm"], 2), edited_steps(Learner(), EDITS["norm"], 2))


@pytest.mark.parametrize("edit", HARMLESS.values(), ids=HARMLESS)
def test_a_change_that_does_the_same_to_the_mean_passes(team, edit):
    _, a = team("a")
    assert_same(edited_steps(a, edit, 2), edited_steps(Learner(), edit, 2))


def test_clipping_that_has_yet_to_bite_is_announced(team, caplog):
    edited_steps(team("a")[1], partial(clip_grad_norm_, max_norm=1000), 2)
    assert caplog.text.count("once it does, step() raises") == 1


def test_a_thawed_parameter_is_watched_too(team):
    _, a = team("a", model=lambda: mlp().requires_grad_(False))
    a.model.requires_grad_()
    a.step()
    with pytest.raises(ConfigError, match="max_grad_norm="):
        edited_steps(a, EDITS["norm"])


def scaled_steps(peer, scale, *calls, steps=2, factor=1.0):
    scaler = GradScaler("cpu", init_scale=scale)
    work = {
        "unscale": lambda: scaler.unscale_(peer.optimizer),
        "unscale_inner": lambda: scaler.unscale_(peer.optimizer._inner),
        "synchronize": lambda: peer.hub and peer.optimizer.synchronize(),
        "clip_data": lambda: EDITS["data_scaled"](peer.model.parameters()),
        "clip": lambda: clip_grad_norm_(peer.model.parameters(), 0.01),
    }
    for step in range(steps):
        scaler.scale(loss_of(peer.model, batch(step)).float() * factor).backward()
        for call in calls:
            work[call]()
        scaler.step(peer.optimizer)
        scaler.update()
        peer.optimizer.zero_grad()
    return peer


@pytest.mark.parametrize("calls", [(), ("unscale",), ("unscale", "synchronize", "clip")], ids=str)
def test_peers_may_have_any_loss_scales(team, calls):
    _, *peers = team("abc", inner=sgd)
    scales = dict(zip(peers, (1.0, 1000.0, 65536.0), strict=True))
    each(peers, lambda peer: scaled_steps(peer, scales[peer], *calls))
    assert_close(peers[0], scaled_steps(Learner(inner=sgd), 8.0, *calls))


@pytest.mark.parametrize(
    ("calls", "cure"),
    [
        (("synchronize", "unscale"), "before optimizer.synchronize"),
        (("synchronize", "unscale", "clip"), "before optimizer.synchronize"),
        (("synchronize",), "before optimizer.synchronize"),
        (("unscale", "clip"), "max_grad_norm="),
        (("unscale", "clip_data"), "max_grad_norm="),
        (("unscale_inner",), "the wrapper"),
    ],
    ids=str,
)
def test_a_scaler_that_is_used_in_another_order_is_refused(team, calls, cure):
    _, a = team("a")
    with pytest.raises(ConfigError, match=cure):
        scaled_steps(a, 1024.0, *calls)
    assert_same(a, Learner())


def half():
    return nn.Linear(4, 2).half()


@pytest.mark.parametrize("options", [{}, {"wrap": DiLoCo, "local_steps": 9}])
def test_a_float16_model_under_a_scaler_is_as_in_pytorch(team, options):
    for peer in team("a", model=half, inner=sgd, **options)[1], Learner(model=half, inner=sgd):
        with pytest.raises(ValueError, match="unscale FP16"):
            scaled_steps(peer, 1024.0)
    fused = {"model": half, "inner": partial(torch.optim.Adam, lr=0.01, eps=1e-12, fused=True)}
    peers = team("a", **fused, **options)[1], Learner(**fused)
    a, plain = (scaled_steps(peer, 2.0**30, steps=1, factor=1e-9) for peer in peers)
    assert not torch.equal(plain.model.weight, Learner(**fused).model.weight)
    assert_close(a, plain)
