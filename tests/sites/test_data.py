"""A site leases samples for its ranks."""

from collections import Counter
from itertools import chain

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from gradnet import ConfigError
from gradnet.torch import LeaseLoader, LeaseSampler
from tests.pytorch.support import batch, loss_of
from tests.sites.training import assert_all_like, network, sgd, together, weights

SIZE = 53
INPUTS = batch("all", size=SIZE)


def _shard(number):
    return [(INPUTS[row], row) for row in range(number, SIZE, 4)]


def _loader(me, source):
    size = 2 + me.rank
    dataset = TensorDataset(INPUTS, torch.arange(SIZE))
    if source == "stream":
        return LeaseLoader(me.optimizer, range(4), size, read=_shard)
    if source == "rows":
        return LeaseLoader(me.optimizer, dataset, size)
    sampler, workers = LeaseSampler(me.optimizer, dataset, size), int(source == "workers")
    context = "fork" if workers else None
    return DataLoader(
        dataset, batch_sampler=sampler, num_workers=workers, multiprocessing_context=context
    )


def _epochs(me, source, weighing):
    """The weights, and the rows that this rank was given for each step."""
    optimizer, loader, given = me.optimizer, _loader(me, source), []
    while optimizer.epoch < 2:
        for inputs, rows in loader:
            given.append((me.name, optimizer.global_step, rows.tolist()))
            if weighing == "add_weight":
                optimizer.add_weight(10 * len(rows))
            loss_of(me.model, inputs).backward()
            optimizer.step(**{"weight": 10 * len(rows)} if weighing == "step" else {})
            optimizer.zero_grad()
    return weights(me), given


@pytest.mark.parametrize(
    ("source", "weighing"),
    [
        ("sampler", "none"),
        ("sampler", "step"),
        ("workers", "add_weight"),
        ("rows", "none"),
        ("stream", "step"),
    ],
)
def test_each_sample_counts_once_in_an_epoch_and_as_in_one_process(run, source, weighing):
    hub, sites, _ = run(["plain 1", "ddp 2", "fsdp 3"], inner=sgd)
    trained, given = zip(*together(sites, _epochs, source, weighing), strict=True)
    torch.manual_seed(0)
    model, seen = network(), Counter()
    optimizer = sgd(model.parameters())
    for record in sorted(hub.get("/steps"), key=lambda record: record["step"]):
        names = {name for name, peer in record["peers"].items() if peer["weight"]}
        batches = (rows for n, s, rows in chain(*given) if n in names and s == record["step"] - 1)
        if rows := sorted({row for rows in batches for row in rows}):  # Fillers repeat rows.
            assert record["weight"] == len(rows) * (1 if weighing == "none" else 10)
            seen.update(rows)
            loss_of(model, INPUTS[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert seen == dict.fromkeys(range(SIZE), 2)
    assert_all_like(model.state_dict(), trained)


def _passes(me, size):
    """Two backward passes for a step, of which the epoch's last is short."""
    optimizer = me.optimizer
    sampler = LeaseSampler(optimizer, 24 + 7, size)
    for number, rows in enumerate(sampler):
        optimizer.add_weight(len(rows))
        (loss_of(me.model, INPUTS[rows]) / 2).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    return weights(me), optimizer.epoch


@pytest.mark.parametrize("form", ["ddp 2", "fsdp 2"])
def test_several_passes_for_a_step_are_those_of_one_process_with_the_sites_batch(run, form):
    _, (site,), _ = run([form], inner=sgd)
    _, (single,), _ = run(["plain 1"], inner=sgd)
    assert_all_like(single(_passes, 8)[0], site(_passes, 4))


def _unlike(me, what):
    sampler = LeaseSampler(me.optimizer, SIZE, 2, seed=me.rank if what == "seed" else 0)
    workers = {"num_workers": 1, "multiprocessing_context": "fork"} if me.rank else {}
    next(iter(DataLoader(INPUTS, batch_sampler=sampler, **workers)))


@pytest.mark.parametrize("what", ["seed", "num_workers"])
def test_ranks_with_unlike_loaders_are_told_so(run, what):
    _, (site,), _ = run(["ddp 2"])
    for error in site.begin(_unlike, what).outcomes():
        assert isinstance(error, ConfigError)
        assert what in str(error)
