# ruff: noqa: F811
import itertools
import signal
import sys

import pytest
import torch

import gradnet
from gradnet.torch import DiLoCo, LeaseSampler
from tests.pytorch.counting import SAMPLES, assert_counts, counter, hub, trained_on  # noqa: F401
from tests.pytorch.support import ROOT, background, each
from tests.support.processes import Process
from tests.support.waiting import WAIT_SECONDS, until


@pytest.mark.slow
@pytest.mark.parametrize("shards", [0, 3], ids=["workers", "stream"])
def test_with_a_kill_and_a_join_each_sample_counts_once_in_each_epoch(
    coordinator, stopped_later, shards
):
    hub = coordinator(aggregation="sum", start_peers=2, min_peers=2, heartbeat_timeout=600)
    program = [sys.executable, "-m", "tests.pytorch.counting", hub.url, shards]
    a, victim, joiner = (
        stopped_later(Process([*program, *words], cwd=ROOT))
        for words in (["a"], ["victim", 5], ["joiner"])
    )
    a.tell()
    victim.tell()
    victim.expect("hanging")
    victim.signal(signal.SIGKILL)  # Its workers outlive it, and must not keep it a member.
    until(lambda: hub.stats()["lost_peers"])
    joiner.tell()
    for process in (a, joiner):
        assert process.wait() == 0, process.output
        assert "counts: [2.0]" in process.stdout
    assert trained_on(hub) == 2 * SAMPLES


def test_a_pass_alone_is_an_epoch_in_a_new_order(hub, counter):
    a, orders = counter(hub), []
    for epoch in range(2):
        assert a.optimizer.epoch == epoch
        batches = [rows for rows in a.loader if a.step(rows) is None]
        orders.append(torch.cat(batches).tolist())
        assert sorted(orders[-1]) == list(range(SAMPLES))
    assert orders[0] != orders[1]
    assert [hub.get(f"/steps/{step}")["weight"] for step in (1, 21)] == [5, 3]


@pytest.mark.parametrize("target", [None, 30])
def test_peers_with_other_batch_sizes_share_the_epochs(coordinator, counter, target):
    hub = coordinator(aggregation="sum", start_peers=3, target_weight=target)
    peers = [counter(hub, name, size=size) for name, size in zip("abc", (3, 8, 40), strict=True)]
    each(peers, lambda peer: peer.train(2))
    assert trained_on(hub) == 2 * SAMPLES
    assert all(torch.equal(peer.counts, peers[0].counts) for peer in peers)
    assert peers[0].counts.min() > 0


def test_diloco_trains_on_each_sample_once(coordinator, counter):
    hub = coordinator(aggregation="sum", start_peers=2)
    options = {"wrap": DiLoCo, "local_steps": 4, "outer_lr": 1, "outer_momentum": 0}
    peers = [counter(hub, name, **options) for name in "ab"]
    assert_counts(2, *each(peers, lambda peer: peer.train(2)))


def doubled_by_hand(counter, epochs):
    for rows in counter.batches(epochs):
        counter.backward(rows)
        if counter.optimizer.synchronize():
            counter.model.weight.grad *= 2
        counter.optimizer.step()
        counter.optimizer.zero_grad()
    return counter


def test_a_loop_that_synchronizes_sees_every_step_of_an_epochs_tail(coordinator, counter):
    hub = coordinator(aggregation="sum", start_peers=3)
    peers = [counter(hub, name, size=50 if name == "a" else 20) for name in "abc"]
    assert_counts(6, *each(peers, lambda peer: doubled_by_hand(peer, 3)))
    assert trained_on(hub) == 3 * SAMPLES


def test_a_joiner_that_synchronizes_sees_every_step_after_its_state(coordinator, counter):
    hub = coordinator(aggregation="sum", min_peers=2)
    a, b = counter(hub, "a"), counter(hub, "b")
    founder = background(doubled_by_hand, a, 3)
    doubled_by_hand(b, 1).stop()
    assert_counts(6, doubled_by_hand(counter(hub, "c"), 3), founder.result(WAIT_SECONDS))


def test_a_pass_that_is_broken_off_gives_its_batches_back(hub, counter):
    a = counter(hub)
    first, *_ = itertools.islice(a.loader, 4)
    a.step(first)
    assert_counts(1, a.train(1))


def test_samples_that_are_lent_again_after_an_absence_count_once(hub, counter):
    a = counter(hub, accumulation_steps=3)
    batches = a.batches(1)
    a.step(next(batches))
    with a.optimizer.away():
        pass
    for rows in batches:
        a.step(rows)
    assert trained_on(hub) == SAMPLES
    assert a.counts.min() > 0


def test_a_batch_that_overflows_comes_round_again(hub, counter):
    a = counter(hub)
    for number, rows in enumerate(a.batches(1)):
        scaler = torch.amp.GradScaler("cpu", torch.inf if number in (2, 7) else 4.0)
        scaler.scale(-a.model(rows).sum()).backward()
        scaler.step(a.optimizer)
        a.optimizer.zero_grad()
    assert_counts(1, a)


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_a_sample_that_is_always_nan_does_not_hold_up_the_epoch(hub, counter, accumulation_steps):
    a = counter(hub, size=1, accumulation_steps=accumulation_steps)
    for rows in a.batches(1):
        (-a.model(rows).sum() * (torch.nan if 17 in rows else 1)).backward()
        a.optimizer.step()
        a.optimizer.zero_grad()
    assert (a.counts == 0).nonzero().flatten().tolist() == [17]


def test_a_checkpoint_resumes_in_the_middle_of_an_epoch(hub, coordinator, counter):
    a = counter(hub)
    for rows in itertools.islice(a.loader, 7):
        a.step(rows)
    b = counter(coordinator(aggregation="sum"), "b", size=9)
    b.model.load_state_dict(a.model.state_dict())
    b.optimizer.load_state_dict(a.optimizer.state_dict())
    assert_counts(1, b.train(1))


def test_add_weight_counts_the_batches_of_a_step_and_a_pass_must_end_with_one(hub, counter):
    a = counter(hub)
    for number, rows in enumerate(a.loader, 1):
        a.backward(rows)
        a.optimizer.add_weight(len(rows))
        if number % 2 == 0:
            a.optimizer.step()
            a.optimizer.zero_grad()
    with pytest.raises(gradnet.ConfigError, match="end of each pass"):
        next(iter(a.loader))
    a.optimizer.step()
    assert_counts(1, a)


def test_bad_arguments_and_another_data_set_are_refused(hub, counter):
    a = counter(hub)
    with pytest.raises(gradnet.ConfigError, match="DistributedOptimizer or DiLoCo"):
        LeaseSampler(range(9), a.optimizer, 1)
    for dataset, size in (([], 1), (9, 0)):
        with pytest.raises(gradnet.ConfigError, match="size must be a whole number"):
            LeaseSampler(a.optimizer, dataset, size)
    with pytest.raises(gradnet.ConfigError, match="needs a LeaseLoader"):
        LeaseSampler(a.optimizer, iter([1]), 1)
    a.step(next(iter(a.loader)))
    with pytest.raises(gradnet.ConfigError, match=f"the run's has {SAMPLES}"):
        next(iter(LeaseSampler(a.optimizer, 9, 1)))
