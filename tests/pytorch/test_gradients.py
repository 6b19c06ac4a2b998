"""What happens to a gradient before it is applied: clipping, loss scaling and accumulation."""

from functools import partial

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import gradnet
from gradnet.torch import DiLoCo
from tests.pytorch.support import (
    Learner,
    assert_close,
    assert_same,
    batch,
    each,
    loss_of,
    normed,
    sgd,
    train,
    train_until_in,
)

clip = partial(clip_grad_norm_, max_norm=0.1)


def one_process(steps, names="ab", **options):
    """Trained on all the batches that peers with `own_data` have."""
    whole = Learner(inner=sgd, **options)
    for step in range(steps):
        whole.step(torch.cat([batch(step, name) for name in names]))
    return whole


@pytest.mark.parametrize("how", [{"max_grad_norm": 0.1}, {"by_hand": clip}], ids=["bound", "hand"])
@pytest.mark.parametrize("settings", [{}, {"gradient_clipping": 0.2}], ids=["only", "second"])
def test_it_is_the_groups_gradient_that_is_clipped(team, how, settings):
    hub, a, b = team("ab", settings, inner=sgd, own_data=True, **how)
    train([a, b], 5)
    assert_same(a, b)
    assert_close(a, one_process(5, by_hand=clip))
    assert a.optimizer.grad_norm == hub.get("/steps/5")["grad_norm"] > 0.2


@pytest.mark.parametrize("how", [{"max_grad_norm": 0.1}, {"by_hand": clip}], ids=["bound", "hand"])
def test_missed_steps_are_clipped_too_after_an_absence_and_a_join(team, learner, how):
    hub, a, b = team("ab", inner=sgd, **how)
    train([a, b], 1)
    with b.optimizer.away():
        a.train(6)
    train_until_in(b, a)
    assert_same(a, b)
    a.stop()
    c = learner(hub, "c", inner=sgd, seed=1, **how)
    steps = train_until_in(c, b)
    assert_same(b, c)
    assert_close(c, Learner(inner=sgd, by_hand=clip).train(steps))


def test_a_peer_that_synchronizes_and_is_left_out_gets_back_in(team):
    hub, a, b = team("ab", {"timeout": 0.2}, inner=sgd, by_hand=clip)
    train_until_in(b, a)
    a.train(a.global_step + 10)
    steps = train_until_in(b, a)
    assert hub.stats()["failed_steps"] >= 1
    assert_same(a, b, Learner(inner=sgd, by_hand=clip).train(steps))


def test_a_gradient_that_is_zeroed_in_place_after_a_left_out_step_is_exchanged(team):
    def work(peer):
        for number in range(4):
            peer.backward()
            if peer.optimizer.synchronize() and number != 1:
                peer.optimizer.step()
            peer.model.zero_grad(set_to_none=False)
        return peer.global_step

    _, a, b = team("ab", own_data=True)
    assert each([a, b], work) == [4, 4]
    assert_same(a, b)


@pytest.mark.parametrize("cleared_by", ["model", "optimizer"])
def test_step_may_be_left_out_after_synchronize(team, cleared_by):
    _, a = team("a", inner=sgd, accumulation_steps=2)
    plain = Learner(inner=sgd)
    for number in range(6):
        a.backward(batch(number // 2))
        if a.optimizer.synchronize() and a.global_step != 2:
            a.optimizer.step()
            plain.step(batch(number // 2))
        getattr(a, cleared_by).zero_grad(set_to_none=cleared_by == "model")
    assert (a.global_step, plain.global_step) == (3, 2)
    assert_same(a, plain)


def test_a_step_with_nothing_usable_updates_nothing(team):
    hub, a = team("a")
    a.step(batch() * torch.nan)
    assert hub.get("/steps/1")["skipped"]
    assert a.global_step == 1
    assert_same(a, Learner())


def scaled_step(learner, scaler, inputs, by_hand=False):
    with torch.autocast("cpu", torch.float16):
        loss = loss_of(learner.model, inputs)
    scaler.scale(loss).backward()
    if by_hand:
        scaler.unscale_(learner.optimizer)
        learner.optimizer.synchronize()
    scaler.step(learner.optimizer)
    scaler.update()
    learner.optimizer.zero_grad()


@pytest.mark.parametrize("by_hand", [False, True], ids=["step", "synchronize"])
@pytest.mark.parametrize(
    "inner", [sgd, partial(torch.optim.AdamW, fused=True)], ids=["sgd", "fused"]
)
@pytest.mark.parametrize("rule", ["fedavg", "mean", "weighted_mean"])
def test_peers_with_other_loss_scales_go_on_as_one_when_one_overflows(team, inner, by_hand, rule):
    hub, a, b = team("ab", {"drift_steps": 1, "aggregation": rule}, inner=inner)
    scales = {"a": 2.0**40, "b": 2.0**10}

    def work(learner):
        scaler = torch.amp.GradScaler("cpu", scales[learner.name], backoff_factor=2.0**-14)
        for step in range(5):
            scaled_step(learner, scaler, batch(step), by_hand and learner.hub)
        return scaler.get_scale()

    assert each([a, b], work) == [2.0**12, 2.0**10]
    assert [hub.get(f"/steps/{step}")["weight"] for step in range(1, 6)] == [1, 1, 2, 2, 2]
    assert (hub.stats()["failed_steps"], hub.stats()["repairs"]) == (0, 0)
    assert_same(a, b)
    work(plain := Learner(name="b", inner=inner))
    torch.testing.assert_close(a.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-4)


def test_when_all_overflow_the_step_is_skipped(team):
    _, a = team("a", model=normed)
    scaled_step(a, torch.amp.GradScaler("cpu", 2.0**40), batch())
    assert a.global_step == 1
    scaled_step(plain := Learner(model=normed), torch.amp.GradScaler("cpu", 2.0**40), batch())
    assert_same(a, plain)


def test_synchronizing_a_gradient_that_is_still_scaled_is_an_error(team):
    _, a = team("a")
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(a.model, batch())).backward()
    a.optimizer.synchronize()
    with pytest.raises(gradnet.ConfigError, match="unscale_"):
        scaler.step(a.optimizer)


def test_ragged_micro_batches_give_the_gradient_of_one_process(coordinator, learner):
    sizes = {"a": [1, 7], "b": [2, 5, 1]}
    hub = coordinator(start_peers=2)
    peers = [learner(hub, n, inner=sgd, accumulation_steps=len(sizes[n])) for n in sizes]

    def work(peer):
        for step in range(4):
            for inputs in batch(step, peer.name).split(sizes[peer.name]):
                assert peer.global_step == step
                peer.step(inputs)

    each(peers, work)
    assert_same(*peers)
    assert_close(peers[0], one_process(4))


def test_with_a_target_weight_a_step_is_made_of_all_that_the_peers_accumulated(team):
    hub, a, b = team("ab", {"target_weight": 40}, inner=sgd)
    used = {step: [] for step in range(4)}

    def work(peer):
        while (step := peer.global_step) < 4:
            inputs = batch(step, peer.name, len(used[step]), size={"a": 3, "b": 7}[peer.name])
            used[step].append(inputs)
            peer.step(inputs)

    each([a, b], work)
    whole = Learner(inner=sgd)
    for step, batches in used.items():
        assert hub.get(f"/steps/{step + 1}")["weight"] == sum(map(len, batches)) >= 40
        whole.step(torch.cat(batches))
    assert_same(a, b)
    assert_close(a, whole)


def test_what_was_accumulated_before_an_absence_is_dropped(team):
    _, a, b = team("ab", accumulation_steps=2)
    train([a, b], 1)
    b.step(batch("stale"))
    with b.optimizer.away():
        a.train(3)
    train([a, b], 5)
    assert_same(a, b, Learner().train(5))


def test_under_diloco_a_batch_that_overflows_is_passed_over_and_the_round_counts(team):
    outer = {"wrap": DiLoCo, "local_steps": 4, "outer_lr": 1, "outer_momentum": 0}
    hub, a = team("a", inner=sgd, model=normed, **outer)
    plain = Learner(inner=sgd, model=normed)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(4):
        scaler.scale(loss_of(a.model, batch(step) * (1 if step else torch.nan))).backward()
        scaler.step(a.optimizer)
        scaler.update()
        a.optimizer.zero_grad()
        if step:
            plain.step(batch(step))
    assert hub.get("/steps/1")["weight"] == 3
    plain.model[1].num_batches_tracked += 1
    assert_close(a, plain)
