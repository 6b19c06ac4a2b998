"""One worker: trains for as many steps as stdin asks, or reports on its model."""

import hashlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from benchmarks.pytorch.tasks import SleepingTask, Task, TextTask
from benchmarks.pytorch.team import PEERS, Recipe, Report, SleepingLayers
from gradnet.torch import DistributedOptimizer

_STRIDE = 997


class Stepper(Protocol):
    """What the loop needs of an optimizer."""

    def step(self) -> object: ...

    def zero_grad(self) -> None: ...


class Worker:
    """Trains `task` through `forward` and `optimizer`, which wrap the task's own or are those."""

    def __init__(self, task: Task, forward: nn.Module, optimizer: Stepper) -> None:
        self._task, self._forward, self._optimizer = task, forward, optimizer
        self._start = self._flat()[::_STRIDE].clone()

    def step(self) -> float:
        """Gives the time at which it ended."""
        task, batch = self._task, self._task.batch()
        self._forward(batch).backward()
        if task.max_grad_norm and isinstance(self._forward, DistributedDataParallel):
            nn.utils.clip_grad_norm_(task.model.parameters(), task.max_grad_norm)
        self._optimizer.step()
        if task.scheduler:
            task.scheduler.step()
        self._optimizer.zero_grad()
        return time.monotonic()

    @torch.no_grad()
    def report(self) -> Report:
        """The loss is that on this worker's share of the held-out samples."""
        model, share = self._task.model, self._task.held_out()
        model.eval()
        total = sum(model(part).item() * len(part) for part in torch.split(share, 128))
        model.train()
        flat = self._flat()
        digest = hashlib.sha256(flat.numpy().tobytes()).hexdigest()
        moves = (flat[::_STRIDE] - self._start).tolist()
        return Report(total / len(share), digest, moves, len(flat))

    def _flat(self) -> Tensor:
        parameters = (parameter.detach() for parameter in self._task.model.parameters())
        whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in parameters)
        return nn.utils.parameters_to_vector(whole).cpu()


def replicated(model: nn.Module, bucket_mib: float | None) -> nn.Module:
    return DistributedDataParallel(model, bucket_cap_mb=bucket_mib, gradient_as_bucket_view=True)


def serve(new_worker: Callable[[float | None], Worker]) -> None:
    """Answer the orders on stdin. `new_worker` is given DDP's bucket size, or at first None."""
    worker = new_worker(None)
    print(json.dumps("ready"), flush=True)
    for order in map(json.loads, sys.stdin):
        answer: object = "ready"
        match order:
            case "report":
                answer = worker.report()
            case {"restart": bucket_mib}:
                worker = new_worker(bucket_mib)
            case steps:
                answer = [worker.step() for _ in range(steps)]
        print(json.dumps(answer), flush=True)


def _join(rank: int, task: Task, url: str) -> Optimizer:
    optimizer = DistributedOptimizer(
        task.optimizer, task.model, url, name=str(rank), max_grad_norm=task.max_grad_norm
    )
    if task.scheduler:
        optimizer.track(scheduler=task.scheduler)
    return optimizer


def main() -> None:
    rank, (system, kind, fields, text, url) = int(sys.argv[1]), json.loads(sys.argv[2])
    new_task: Callable[[], Task] = (
        partial(TextTask, Recipe(*fields), text, rank)
        if kind == Recipe.__name__
        else partial(SleepingTask, SleepingLayers(*fields), rank)
    )
    if system == "ddp":
        torch.distributed.init_process_group("gloo", init_method=url, rank=rank, world_size=PEERS)

    def new_worker(bucket_mib: float | None) -> Worker:
        task = new_task()
        if system == "ddp":
            return Worker(task, replicated(task.model, bucket_mib), task.optimizer)
        return Worker(task, task.model, _join(rank, task, url))

    serve(new_worker)


if __name__ == "__main__":
    main()
