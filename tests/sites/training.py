"""What the ranks of a site do in these tests, and one process that does the same."""

import math
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

from gradnet.torch import DiLoCo, DistributedOptimizer, overlap
from tests.pytorch.support import batch, loss_of
from tests.support.waiting import until

adam = partial(torch.optim.Adam, lr=0.01)
sgd = partial(torch.optim.SGD, lr=0.01, momentum=0.9)


def network(width=7):
    """No side divides by 2 or 3, and the last layer leaves a third rank nothing."""
    return nn.Sequential(
        nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
    )


wide = partial(network, 301)
"""Its gradient is streamed, and its middle layer is more than the outer tuner samples."""


def parallel(model, kind, size, device="cpu"):
    model.to(device)
    if kind == "plain":
        return model
    if kind == "ddp":
        return DistributedDataParallel(model)
    options = {"mesh": init_device_mesh(device, (size,))}
    if kind == "hybrid":
        options["mesh"] = init_device_mesh(device, (2, size // 2), mesh_dim_names=("copy", "shard"))
    if kind == "columns":
        options["shard_placement_fn"] = lambda p: Shard(1) if p.shape[1:] == (4,) else None
    for layer in list(model.children())[:3:2]:  # The last is the root's, which it keeps whole.
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def wrap(me, url, name, kind, model=network, inner=adam, seed=0, device="cpu", **options):
    """With `local_steps` it is DiLoCo."""
    overlap.COMPUTING_FRACTION = math.inf  # Else peers on one machine's CPU wouldn't overlap.
    torch.manual_seed(seed)
    me.name, me.device, me.model = name, device, parallel(model(), kind, me.size, device)
    wrapper = DiLoCo if "local_steps" in options else DistributedOptimizer
    me.optimizer = wrapper(inner(me.model.parameters()), me.model, url, name=name, **options)


def rows_of(step, name, rank):
    """They differ in number between ranks and steps."""
    return batch(step, name, rank, size=1 + (3 * rank + step + len(name)) % 5)


def step(me, ranks=None):
    """With `ranks`, every process trains on the batches of so many."""
    optimizer, ranks = me.optimizer, [me.rank] if ranks is None else range(ranks)
    rows = torch.cat([rows_of(optimizer.global_step, me.name, rank) for rank in ranks])
    optimizer.add_weight(len(rows))
    (loss := loss_of(me.model, rows.to(me.device))).backward()
    optimizer.step(scalars={"loss": loss})
    optimizer.zero_grad()


def train(me, steps, ranks=None):
    while me.optimizer.global_step < steps:
        step(me, ranks)
    return weights(me)


def train_until_in(hub, name, sites, stride=1, then=None):
    """Train until `name`, the last site, has contributed, and on to a common step.

    Returns that step, and the ranks' weights or values of `then`. `stride` calls make an exchange.
    """
    *others, late = sites
    first = hub.stats()["step"]

    def has_contributed():
        records = (each for each in hub.get("/steps") if each["step"] > first)
        if any(each["peers"].get(name, {}).get("weight") for each in records):
            return True
        (joiner,) = (peer for peer in hub.get("/peers") if peer["name"] == name)
        if joiner["needs_state"] or joiner["state"] == "active":  # Else let it catch up.
            together(others, step)
        return False

    with tempfile.TemporaryDirectory() as folder:
        late.begin(_train_until_told, path := Path(folder, "goal"), then or weights)
        until(has_contributed)
        goal = (hub.stats()["step"] + 5) * stride
        Path(folder, "draft").write_text(str(goal))
        Path(folder, "draft").rename(path)
        return goal, together(others, _train_until_told, path, then or weights) + late.values()


def _train_until_told(me, path, then):
    goal = torch.tensor(0)
    while not goal or me.optimizer.global_step < goal:
        step(me)
        goal.fill_(int(path.read_text()) if path.exists() else 0)
        torch.distributed.broadcast(goal, 0)
    return then(me)


def close(me):
    me.optimizer.close()
    return weights(me)


def weights(me):
    state = getattr(me.model, "module", me.model).state_dict()
    whole = {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in state.items()}
    return {name: tensor.to("cpu", copy=True) for name, tensor in whole.items()}


def one_process(hub, sizes, steps, model=network, inner=adam, max_grad_norm=None):
    """The weights of plain PyTorch, on the batches of all ranks of each step's contributors."""
    torch.manual_seed(0)
    model = model()
    optimizer = inner(model.parameters())
    for number, names in enumerate(contributors(hub, steps)):
        rows = [rows_of(number, name, rank) for name in names for rank in range(sizes[name])]
        loss_of(model, torch.cat(rows)).backward()
        if max_grad_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def contributors(hub, steps):
    def records():
        found = {record["step"]: record for record in hub.get("/steps?limit=1000")}
        return steps in found and found

    found = until(records)
    return [
        [
            name
            for name, p in found[n]["peers"].items()
            if p["status"] == "aggregated" and p["weight"]
        ]
        for n in range(1, steps + 1)
    ]


def together(sites, function, *arguments, **keywords):
    """The values of all ranks of all `sites`."""
    for site in sites:
        site.begin(function, *arguments, **keywords)
    return [value for site in sites for value in site.values()]


def assert_all_like(expected, given, tolerance=1e-5):
    """The ranks' weights are equal to the bit, and close to the `expected`."""
    for each in given:
        torch.testing.assert_close(each, given[0], rtol=0, atol=0)
    torch.testing.assert_close(given[0], expected, rtol=tolerance, atol=tolerance)
