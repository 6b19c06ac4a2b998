"""Peers on a GPU. This file needs no fixture from outside it, so that it can run alone."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

from gradnet.torch import DiLoCo, DistributedOptimizer
from tests.support.hosted import Hosted

GPU = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

sgd = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
fused = partial(torch.optim.AdamW, lr=0.001, fused=True)


class Trainer:
    """A CNN whose gradient is large enough to be streamed. Without a `hub`, plain PyTorch."""

    def __init__(self, hub=None, name="a", *, device=GPU, inner=sgd, seed=0, wrap=None, **options):
        torch.manual_seed(seed)
        first = nn.Conv2d(2, 16, 3, bias=False)
        layers = first, nn.BatchNorm2d(16), nn.Tanh(), nn.Flatten(), nn.Linear(16 * 36, 100)
        self.model = nn.Sequential(*layers).to(device, options.pop("dtype", torch.float32))
        self.model.to(memory_format=torch.channels_last)
        self.name, self.optimizer = name, inner(self.model.parameters())
        if hub:
            wrap = wrap or DistributedOptimizer
            self.optimizer = wrap(self.optimizer, self.model, hub.url, name=name, **options)

    def loss(self, number):
        inputs = torch.randn(8, 2, 8, 8, generator=torch.Generator().manual_seed(number))
        return (self.model(inputs.to(self.model[0].weight)).float() - 1).square().mean()

    def step(self, number):
        self.loss(number).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps, own_data=True):
        while (step := self.optimizer.global_step) < steps:
            self.step(step + own_data * 1000 * ord(self.name))

    def state(self):
        return self.model.state_dict(), self.optimizer.state_dict()["state"]


@pytest.fixture(autouse=True)
def _repeatable_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture
def run():
    """`hub, join = run(**settings)` starts a coordinator; `join(name, **options)` a `Trainer`."""
    with contextlib.ExitStack() as stack:

        def start(**settings):
            hub = Hosted(**{"drift_steps": 2, "heartbeat_timeout": 60} | settings)
            stack.callback(hub.stop)

            def join(name, **options):
                trainer = Trainer(hub, name, **options)
                stack.enter_context(trainer.optimizer)
                return trainer

            return hub, join

        yield start


def each(trainers, work):
    """A peer that fails leaves, so that the others don't wait for it."""

    def guarded(trainer):
        try:
            return work(trainer)
        except BaseException:
            trainer.optimizer.close()
            raise

    with ThreadPoolExecutor(len(trainers)) as pool:
        return list(pool.map(guarded, trainers))


assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inner", [sgd, fused], ids=["sgd", "fused"])
def test_a_peer_alone_equals_plain_pytorch(run, inner, dtype):
    a, plain = run()[1]("a", inner=inner, dtype=dtype), Trainer(inner=inner, dtype=dtype)
    for step in range(5):
        a.step(step)
        plain.step(step)
    assert_equal(a.state(), plain.state())


def test_gradients_are_copied_and_sent_during_the_backward_pass(run):
    hub, join = run(start_peers=2)
    peers, plain = [join("a"), join("b")], Trainer()
    each(peers, lambda peer: peer.train(4, own_data=False))
    for step in range(4):
        plain.step(step)
    torch.testing.assert_close(peers[0].state(), plain.state())
    assert sum(record["overlapped"] for record in hub.get("/steps")) == 3


def test_staging_buffers_are_pinned_and_reused(run):
    a = run()[1]("a")
    a.train(1)
    staging = a.optimizer._session.staging
    first = dict(staging._buffers)
    a.train(4)
    assert first.keys() == dict(a.model.named_parameters()).keys()
    assert all(buffer.is_pinned() and staging._buffers[n] is buffer for n, buffer in first.items())


@pytest.mark.parametrize("inner", [sgd, fused], ids=["sgd", "fused"])
def test_with_float16_autocast_one_peer_overflows_and_both_stay_equal(run, inner):
    hub, join = run(start_peers=2)
    a, b = join("a", inner=inner), join("b", inner=inner)

    def work(peer):
        scale = {"a": 2.0**50, "b": 2.0**8}[peer.name]
        scaler = torch.amp.GradScaler(GPU, scale, backoff_factor=2.0**-20)
        for step in range(5):
            with torch.autocast(GPU, torch.float16):
                loss = peer.loss(step)
            scaler.scale(loss).backward()
            scaler.step(peer.optimizer)
            scaler.update()
            peer.optimizer.zero_grad()

    each([a, b], work)
    records = [hub.get(f"/steps/{step}") for step in range(1, 6)]
    assert [record["weight"] for record in records] == [1, 1, 2, 2, 2]
    assert all(0 < record["grad_norm"] < 100 for record in records)
    assert_equal(a.state(), b.state())


def test_accumulation_and_clipping_match_one_process(run):
    a, plain = run()[1]("a", accumulation_steps=2, max_grad_norm=0.1), Trainer()
    for step in range(3):
        for number in (2 * step, 2 * step + 1):
            a.step(number)
            (plain.loss(number) / 2).backward()
        nn.utils.clip_grad_norm_(plain.model.parameters(), 0.1)
        plain.optimizer.step()
        plain.optimizer.zero_grad()
    torch.testing.assert_close(a.state(), plain.state())


@pytest.mark.parametrize("device", [GPU, "cpu"])
def test_a_joiner_gets_the_state_of_fused_adamw_on_its_own_device(run, device):
    hub, join = run(min_peers=2, drift_steps=None)
    a, b = join("a", inner=fused), join("b", inner=fused)
    each([a, b], lambda peer: peer.train(3))
    b.optimizer.close()
    c = join("c", inner=fused, device=device, seed=1)
    each([a, c], lambda peer: peer.train(8))
    assert hub.stats()["state_transfers"] == 1
    assert {slots["exp_avg"].device.type for slots in c.optimizer.state.values()} == {device}
    tolerance = {"rtol": 0, "atol": 0} if device == GPU else {"rtol": 1e-4, "atol": 1e-6}
    torch.testing.assert_close(a.state(), c.state(), check_device=False, **tolerance)


def test_a_cpu_peer_beside_a_gpu_peer_stays_close_without_repair(run):
    hub, join = run(start_peers=2)
    a, b = join("a", inner=torch.optim.AdamW), join("b", inner=torch.optim.AdamW, device="cpu")
    each([a, b], lambda peer: peer.train(20))
    torch.testing.assert_close(a.state(), b.state(), check_device=False, rtol=1e-4, atol=1e-6)
    assert (hub.stats()["repairs"], hub.stats()["state_transfers"]) == (0, 0)


def test_diloco_matches_nesterov_sgd_on_the_change_and_repairs_a_founder(run):
    _, join = run(start_peers=2)
    a, b = (join(n, wrap=DiLoCo, local_steps=3, seed=seed) for seed, n in enumerate("ab"))
    each([a, b], lambda peer: peer.train(3, own_data=False))
    assert_equal(a.model.state_dict(), b.model.state_dict())
    b.optimizer.close()
    a.train(9, own_data=False)

    plain = Trainer()
    anchors = copy.deepcopy(list(plain.model.parameters()))
    outer = torch.optim.SGD(anchors, lr=0.7, momentum=0.9, nesterov=True)
    for first in (0, 3, 6):
        for step in range(first, first + 3):
            plain.step(step)
        with torch.no_grad():
            for anchor, parameter in zip(anchors, plain.model.parameters(), strict=True):
                anchor.grad = anchor - parameter
            outer.step()
            for anchor, parameter in zip(anchors, plain.model.parameters(), strict=True):
                parameter.copy_(anchor)
    torch.testing.assert_close(a.model.state_dict(), plain.model.state_dict())
