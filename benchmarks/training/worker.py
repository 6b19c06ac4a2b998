"""One worker: for each job on stdin it joins the group, and trains."""

import hashlib
import json
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.pytorch.tasks import schedule
from benchmarks.training import mnist
from benchmarks.training.runs import Job
from gradnet.torch import DistributedOptimizer


def train(job: Job, rank: int, url: str) -> tuple[str, float, float]:
    """The model's digest, its held-out loss, and its accuracy in percent."""
    torch.manual_seed(job.seed)
    model, batches = mnist.network(), mnist.batches(job.seed, rank, job.batch)
    inner = SGD(model.parameters(), job.lr, momentum=0.9, fused=True)
    with DistributedOptimizer(inner, model, url, name=str(rank)) as optimizer:
        optimizer.track(scheduler=LambdaLR(inner, lambda step: schedule(step, job.steps)))
        for step, (images, labels) in zip(range(1, job.steps + 1), batches, strict=False):
            torch.autograd.backward(functional.cross_entropy(model(images), labels))
            optimizer.step()
            optimizer.zero_grad()
            assert optimizer.global_step == step, "this peer was left out"
    images, labels = mnist.held_out(job.seed)
    with torch.no_grad():
        logits, weights = model(images), nn.utils.parameters_to_vector(model.parameters())
    digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()
    right = int((logits.argmax(1) == labels).sum())
    return digest, float(functional.cross_entropy(logits, labels)), 100 * right / len(labels)


def main() -> None:
    torch.set_flush_denormal(True)  # Moments that decay to nothing would slow it down.
    print(json.dumps("started"), flush=True)
    for job, url in map(json.loads, sys.stdin):
        print(json.dumps(train(Job(*job), int(sys.argv[1]), url)), flush=True)


if __name__ == "__main__":
    main()
