"""Gradients travel during the backward pass. A wrong guess may cost time, and nothing else."""

import copy
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradnet.torch import DistributedOptimizer
from tests.pytorch.support import (
    Learner,
    assert_close,
    assert_same,
    background,
    batch,
    each,
    loss_of,
    sgd,
    train,
)
from tests.support.relay import Relay
from tests.support.waiting import WAIT_SECONDS, until

STEPS = 7
HOMES = pytest.mark.parametrize("listen", ["none", "127.0.0.1:0"], ids=["star", "shares"])


@pytest.fixture(autouse=True)
def _as_if_on_an_accelerator(monkeypatch):
    monkeypatch.setattr("gradnet.torch.overlap.COMPUTING_FRACTION", 1e9)


def deep():
    """About 800 KB, in tensors whose order by name is not that of the backward pass."""
    hidden = [layer for _ in range(5) for layer in (nn.Linear(200, 200), nn.Tanh())]
    return nn.Sequential(nn.Linear(4, 200), *hidden, nn.Linear(200, 2))


def overlapped(hub):
    return sorted(record["step"] for record in hub.get("/steps") if record["overlapped"])


def assert_no_step_failed(hub):
    assert {(r["status"], r["attempts"]) for r in hub.get("/steps")} == {("completed", 1)}


def run_like_one_process(team, loop, model=deep, listen="127.0.0.1:0", **options):
    """Two peers have the same batches, so they must equal plain PyTorch to the bit."""

    def work(learner):
        for step in range(STEPS):
            loop(learner, step)
            learner.optimizer.zero_grad()

    hub, a, b = team("ab", model=model, inner=sgd, listen=listen, **options)
    each([a, b], work)
    work(reference := Learner(model=model, inner=sgd))
    assert_same(reference, a, b)
    assert_no_step_failed(hub)
    return overlapped(hub)


def weighing(learner, weight):
    return {"weight": weight} if learner.hub else {}


@HOMES
def test_every_step_but_the_first_overlaps(team, listen):
    def loop(learner, step):
        learner.backward(batch(step))
        learner.optimizer.step()

    assert run_like_one_process(team, loop, listen=listen) == list(range(2, STEPS + 1))


@HOMES
def test_bytes_are_sent_before_the_backward_pass_ends(team, listen):
    hub, a, b = team("ab", model=deep, listen=listen, own_data=True)
    train([a, b], 1)

    def hold_up(learner):
        requests = learner.optimizer._session.peer._calls.node._requests
        before = requests.bytes_received

        def wait(gradient):
            until(lambda: requests.bytes_received > before + 100_000)

        learner.model[1].weight.register_hook(wait)

    hold_up(a)
    hold_up(b)
    train([a, b], 2)
    assert_same(a, b)
    assert overlapped(hub) == [2]


@HOMES
def test_a_peer_that_was_away_fetches_the_overlapped_steps(team, listen):
    hub, a, b, c = team("abc", model=deep, inner=sgd, listen=listen)
    train([a, b, c], 1)
    with c.optimizer.away():
        train([a, b], 4)
    assert_same(a, b, c)
    assert overlapped(hub) == [2, 3, 4]
    assert hub.stats()["state_transfers"] == 0


@pytest.mark.parametrize("network", [False, True])
def test_training_on_the_cpu_overlaps_only_with_a_network(
    coordinator, learner, stopped_later, monkeypatch, network
):
    monkeypatch.setattr("gradnet.torch.overlap.COMPUTING_FRACTION", 0.0)
    hub = coordinator(start_peers=2)
    way = stopped_later(Relay(hub.url, upgrades=True)) if network else hub
    train([learner(way, name, model=deep) for name in "ab"], 3)
    assert overlapped(hub) == ([2, 3] if network or sys.platform != "linux" else [])


def test_several_backward_passes_overlap_on_the_last(team):
    def loop(learner, step):
        for part in range(3):
            learner.backward(batch(step, part))
        learner.optimizer.step()

    assert run_like_one_process(team, loop) == list(range(2, STEPS + 1))


def test_a_further_backward_pass_is_not_lost(team):
    def loop(learner, step):
        for part in range(2 if step == 2 else 1):
            learner.backward(batch(step, part))
        learner.optimizer.step()

    steps = run_like_one_process(team, loop)
    assert 2 in steps
    assert 3 not in steps


def test_reentrant_checkpointing_overlaps(team):
    def loop(learner, step):
        hidden = learner.model[0](batch(step))
        for layer in learner.model[1:]:
            hidden = checkpoint(layer, hidden, use_reentrant=True)
        hidden.square().mean().backward()
        learner.optimizer.step()

    assert run_like_one_process(team, loop) == list(range(2, STEPS + 1))


@pytest.mark.parametrize("edit", ["negate", "swap"])
def test_an_edit_that_keeps_norms_and_versions_still_reaches_the_result(team, edit):
    def loop(learner, step):
        if waits := learner.hub and step in (1, 2):
            requests = learner.optimizer._session.peer._calls.node._requests
            before = requests.bytes_received
        learner.backward(batch(step))
        if waits:
            until(lambda: requests.bytes_received > before + 200_000)
        if step == 2:
            values = learner.model[9].weight.grad.data
            values.copy_(-values if edit == "negate" else values.flip(0))
        learner.optimizer.step()

    steps = run_like_one_process(team, loop)
    assert 2 in steps
    assert 3 not in steps
    assert STEPS in steps


def test_parameters_that_only_some_steps_use(team):
    def loop(learner, step):
        layers = [layer for n, layer in enumerate(learner.model) if n != (3, 5, None)[step % 3]]
        loss_of(nn.Sequential(*layers), batch(step)).backward()
        learner.optimizer.step()

    assert run_like_one_process(team, loop)[-3:] == [5, 6, 7]


def test_buffers_follow_the_gradients(team):
    def model():
        return nn.Sequential(deep(), nn.BatchNorm1d(2))

    hub, a, b = team("ab", model=model, inner=sgd)
    train([a, b], 4)
    assert_same(a, b)
    assert_close(a, Learner(model=model, inner=sgd).train(4))
    assert overlapped(hub) == [2, 3, 4]


@pytest.mark.parametrize("unscales", [False, True])
def test_a_grad_scaler_overlaps_and_its_scale_may_change(team, unscales):
    def loop(learner, step):
        scaler = vars(learner).setdefault("scaler", torch.GradScaler("cpu", growth_interval=3))
        scaler.scale(loss_of(learner.model, batch(step))).backward()
        if unscales:
            scaler.unscale_(learner.optimizer)
        scaler.step(learner.optimizer)
        scaler.update()

    assert {2, 3, 6} <= set(run_like_one_process(team, loop))


def size_of(name, step):
    return 3 + (5 * step + ord(name)) % 7


@pytest.mark.parametrize("told_early", [True, False], ids=["add_weight", "step(weight=)"])
def test_ragged_weights_overlap_if_told_early_and_else_stop_guessing(team, told_early):
    hub, *peers = team("ab", model=deep, inner=sgd)
    guessed = []

    def work(learner):
        for step in range(STEPS):
            inputs = batch(step, learner.name, size=size_of(learner.name, step))
            if told_early:
                learner.optimizer.add_weight(len(inputs))
            learner.backward(inputs)
            guessed.extend([step + 1] * learner.optimizer._overlap._call.guessed)
            learner.optimizer.step(**{} if told_early else {"weight": len(inputs)})
            learner.optimizer.zero_grad()

    each(peers, work)
    reference = Learner(model=deep, inner=sgd)
    for step in range(STEPS):
        reference.step(torch.cat([batch(step, name, size=size_of(name, step)) for name in "ab"]))
    assert_same(*peers)
    assert_close(peers[0], reference)
    assert_no_step_failed(hub)
    assert overlapped(hub) == (list(range(2, STEPS + 1)) if told_early else [])
    assert told_early or guessed == [2, 2]


def test_accumulation_steps_overlap_on_the_last_batch(team):
    hub, *peers = team("ab", model=deep, inner=sgd, accumulation_steps=3)

    def work(learner):
        for call in range(12):
            learner.step(batch(call, learner.name))

    each(peers, work)
    reference = Learner(model=deep, inner=sgd)
    for first in range(0, 12, 3):
        reference.step(torch.cat([batch(first + n, name) for n in range(3) for name in "ab"]))
    assert_close(peers[0], reference)
    assert overlapped(hub) == [2, 3, 4]


def test_optimizers_that_take_turns_overlap(coordinator):
    torch.manual_seed(0)
    start, hub = [deep(), deep()], coordinator(start_peers=2)

    def work(name):
        models = copy.deepcopy(start)
        inner = [sgd(model.parameters()) for model in models]
        wrapper = name and DistributedOptimizer(inner, models, hub.url, name=name)
        for step in range(8):
            loss_of(models[step % 2], batch(step)).backward()
            wrapper.step(only=inner[step % 2]) if wrapper else inner[step % 2].step()
            inner[step % 2].zero_grad()
        steps = name and overlapped(hub)
        if wrapper:
            wrapper.close()
        return [model.state_dict() for model in models], steps

    (a, steps), (b, _) = each("ab", work)
    torch.testing.assert_close([a, b], [work(None)[0]] * 2, rtol=0, atol=0)
    assert steps == [5, 6, 7, 8]


@pytest.mark.parametrize(
    "settings",
    [
        {"compression": "int8"},
        {"compression": "int4"},
        {"compression": "topk:0.1"},
        {"aggregation": "median"},
        {"max_peer_norm": 0.01},
        {"gradient_clipping": 0.01},
    ],
    ids=str,
)
def test_overlap_changes_no_bit_under_codecs_and_rules(team, settings):
    outcomes = []
    for overlaps in (True, False):
        hub, *peers = team("abc", settings, model=deep, own_data=True, listen="127.0.0.1:0")
        for peer in () if overlaps else peers:
            peer.optimizer._backward.listener = None
        train(peers, 4)
        assert_same(*peers)
        norms = [record["grad_norm"] for record in hub.get("/steps")]
        outcomes.append((peers[0], norms, overlapped(hub)))
    (ours, our_norms, steps), (plain, plain_norms, none) = outcomes
    assert_same(ours, plain)
    assert our_norms == plain_norms
    assert not none
    assert steps == [2, 3, 4] or "max_peer_norm" in settings  # Its first attempts only measure.


@HOMES
@pytest.mark.parametrize("fault", ["raises", "hangs", "NaN"])
def test_a_fault_in_mid_backward_costs_only_that_batch(team, listen, fault):
    settings = {"timeout": 1.0} if fault == "hangs" else {}
    _, a, b, c = team("abc", settings, model=deep, inner=sgd, listen=listen)
    train([a, b, c], 2)
    requests = c.optimizer._session.peer._calls.node._requests
    before, released = requests.bytes_received, threading.Event()

    def fail(gradient):
        until(lambda: requests.bytes_received > before)
        if fault == "NaN":
            return gradient * torch.nan
        if fault == "hangs":
            released.wait(WAIT_SECONDS)
        raise RuntimeError("out of memory")

    def work():
        with c.optimizer:
            c.step(batch("another"))

    c.model[1].weight.register_hook(fail)
    ending = background(work)
    each([a, b], lambda learner: learner.step(batch(2, "")))
    released.set()
    assert isinstance(
        ending.exception(WAIT_SECONDS), type(None) if fault == "NaN" else RuntimeError
    )
    assert_same(a, b)
    assert_close(a, Learner(model=deep, inner=sgd).train(3))
