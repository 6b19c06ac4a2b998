"""One worker: for each job on stdin it joins the group, waits for another line, and trains."""

import contextlib
import hashlib
import json
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.pytorch.tasks import schedule
from benchmarks.pytorch.team import PEERS
from benchmarks.training import mnist
from benchmarks.training.runs import Job
from gradnet.torch import DiLoCo, DistributedOptimizer

_OPTIMIZERS: dict[str, Any] = {"adamw": AdamW, "sgd": partial(SGD, momentum=0.9)}


def train(job: Job, rank: int, rendezvous: str) -> list[object]:
    """When it began, when it had each model to examine, the last one's digest, and the scores.

    Models are only copied on the way, and scored once the training is over.
    """
    torch.manual_seed(job.seed)
    model = mnist.network(job.network)
    inner = _OPTIMIZERS[job.optimizer](model.parameters(), job.lr, fused=True)
    scheduler = LambdaLR(inner, lambda step: schedule(step, job.steps))
    batches, held_out = mnist.batches(job.seed, rank, job.batch), mnist.held_out(job.seed)
    model(next(batches)[0]).sum().backward()  # Warms up, untimed.
    model.zero_grad()
    ends, copies = [], []
    with contextlib.ExitStack() as stack:
        forward, optimizer = model, inner
        if job.system == "ddp":
            forward = stack.enter_context(_ddp(job, model, rank, rendezvous))
        else:
            optimizer = _gradnet(job, inner, model, rendezvous, name=str(rank))
            stack.enter_context(optimizer).track(scheduler=scheduler)
        print(json.dumps("ready"), flush=True)
        sys.stdin.readline()
        start = time.monotonic()
        for step, (images, labels) in zip(range(1, job.steps + 1), batches, strict=False):
            torch.autograd.backward(functional.cross_entropy(forward(images), labels))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            assert getattr(optimizer, "global_step", step) == step, "this peer was left out"
            if step % job.examine_every == 0:
                ends.append(time.monotonic())
                copies += [_flat(model)] * (rank == 0)
    digest = hashlib.sha256(_flat(model).numpy().tobytes()).hexdigest()
    return [start, ends, digest, [_score(model, copy, held_out) for copy in copies]]


def _gradnet(job: Job, inner: Optimizer, model: nn.Module, url: str, **options: Any) -> Any:
    if not job.diloco:
        return DistributedOptimizer(inner, model, url, **options)
    steps, lr, momentum = job.diloco
    return DiLoCo(
        inner, model, url, local_steps=steps, outer_lr=lr, outer_momentum=momentum, **options
    )


@contextlib.contextmanager
def _ddp(job: Job, model: nn.Module, rank: int, store: str) -> Iterator[nn.Module]:
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=PEERS)
    # PowerSGD chains collectives, whose order on Gloo is the same on all ranks only in one bucket.
    cap = 1000 if job.compression.startswith("powersgd") else None
    ddp = DistributedDataParallel(model, bucket_cap_mb=cap, gradient_as_bucket_view=True)
    match job.compression.split(":"):
        case ["fp16"]:
            ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
        case ["powersgd", matrix_rank]:
            state = powerSGD_hook.PowerSGDState(None, int(matrix_rank), start_powerSGD_iter=2)
            ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    yield ddp
    distributed.destroy_process_group()


def _flat(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@torch.no_grad()
def _score(model: nn.Module, weights: Tensor, digits: mnist.Digits) -> tuple[float, float]:
    nn.utils.vector_to_parameters(weights, model.parameters())
    logits, labels = model(digits[0]), digits[1]
    right = int((logits.argmax(1) == labels).sum())
    return float(functional.cross_entropy(logits, labels)), 100 * right / len(labels)


def main() -> None:
    torch.set_flush_denormal(True)  # Moments that decay to nothing would slow any system down.
    print(json.dumps("started"), flush=True)
    while line := sys.stdin.readline():
        job, rendezvous = json.loads(line)
        print(json.dumps(train(Job(*job), int(sys.argv[1]), rendezvous)), flush=True)


if __name__ == "__main__":
    main()
