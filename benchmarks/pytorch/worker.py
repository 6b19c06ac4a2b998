"""One worker: trains for as many steps as stdin asks, or reports on its model."""

import hashlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from benchmarks.pytorch.tasks import SleepingTask, Task, TextTask
from benchmarks.pytorch.team import PEERS, Method, Recipe, Report, SleepingLayers
from gradnet.torch import DistributedOptimizer

_STRIDE = 997


class Worker:
    def __init__(self, rank: int, method: Method, task: Task, url: str) -> None:
        self._task, self._forward, self._optimizer = task, task.model, task.optimizer
        self._start = self._flat()[::_STRIDE].clone()
        if method.system == "ddp":
            self._forward = DistributedDataParallel(
                task.model, bucket_cap_mb=method.bucket_mib, gradient_as_bucket_view=True
            )
        else:
            self._optimizer = _join(rank, task, url)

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
        return nn.utils.parameters_to_vector(self._task.model.parameters()).detach().cpu()


def _join(rank: int, task: Task, url: str) -> Optimizer:
    optimizer = DistributedOptimizer(
        task.optimizer, task.model, url, name=str(rank), max_grad_norm=task.max_grad_norm
    )
    if task.scheduler:
        optimizer.track(scheduler=task.scheduler)
    return optimizer


def main() -> None:
    rank, (method_fields, kind, fields, text, url) = int(sys.argv[1]), json.loads(sys.argv[2])
    method = Method(*method_fields)
    new_task: Callable[[], Task] = (
        partial(TextTask, Recipe(*fields), text, rank)
        if kind == Recipe.__name__
        else partial(SleepingTask, SleepingLayers(*fields), rank)
    )
    if method.system == "ddp":
        torch.distributed.init_process_group("gloo", init_method=url, rank=rank, world_size=PEERS)
    worker = Worker(rank, method, new_task(), url)
    print(json.dumps("ready"), flush=True)
    for order in map(json.loads, sys.stdin):
        answer: object = "ready"
        match order:
            case "report":
                answer = worker.report()
            case {"restart": bucket_mib}:
                worker = Worker(rank, method._replace(bucket_mib=bucket_mib), new_task(), url)
            case steps:
                answer = [worker.step() for _ in range(steps)]
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
