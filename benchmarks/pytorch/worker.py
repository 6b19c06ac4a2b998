"""One worker: trains for as many steps as stdin asks, or reports on its model."""

import hashlib
import json
import os
import sys
import time
import urllib.request
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.pytorch.model import CONTEXT, Transformer
from benchmarks.pytorch.team import PEERS, Method, Recipe, Report
from gradnet.torch import DiLoCo, DistributedOptimizer

MAX_GRAD_NORM = 1.0
HELD_OUT_WINDOWS = 4096
_STRIDE = 997


class Worker:
    def __init__(self, rank: int, method: Method, recipe: Recipe, text: str, url: str) -> None:
        self._rank, self._recipe, self._url = rank, recipe, url
        self._rng = np.random.default_rng([recipe.seed, rank])
        with np.load(text) as texts:
            training, held_out = (
                torch.from_numpy(texts[part]).to(recipe.device) for part in ("training", "held_out")
            )
        self._training = training.unfold(0, CONTEXT + 1, 1)
        windows = held_out.unfold(0, CONTEXT + 1, CONTEXT)
        self._held_out = windows[:: -(-len(windows) // HELD_OUT_WINDOWS)]

        torch.manual_seed(recipe.seed)
        self._model: nn.Module = Transformer(recipe.width, recipe.layers).to(recipe.device)
        self._start = self._flat()
        sample = self._training[: recipe.batch].long()
        if sample.is_cuda:  # Else launching so small a model's kernels takes most of a step.
            torch.cuda.make_graphed_callables(self._model, (sample,))
        self._model(sample).backward()  # Warms up, untimed.
        self._model.zero_grad()

        inner = AdamW(
            self._model.parameters(),
            recipe.lr,
            betas=(0.9, 0.95),
            weight_decay=recipe.weight_decay,
            fused=True,
        )
        self._scheduler = LambdaLR(inner, lambda step: schedule(step, recipe.steps))
        self._optimizer = self._join(method, inner)

    def step(self) -> float:
        """Gives the time at which it ended."""
        starts = self._rng.integers(len(self._training), size=self._recipe.batch)
        self._model(self._training[torch.from_numpy(starts)].long()).backward()
        if isinstance(self._model, DistributedDataParallel):
            nn.utils.clip_grad_norm_(self._model.parameters(), MAX_GRAD_NORM)
        self._optimizer.step()
        self._scheduler.step()
        self._optimizer.zero_grad()
        if self._training.is_cuda:
            torch.cuda.synchronize()
        return time.monotonic()

    @torch.no_grad()
    def report(self) -> Report:
        """The loss is that on this worker's share of the held-out text."""
        share = self._held_out[self._rank :: PEERS][: len(self._held_out) // PEERS]
        self._model.eval()
        total = sum(self._model(part).item() * len(part) for part in torch.split(share.long(), 128))
        self._model.train()
        flat = self._flat()
        digest = hashlib.sha256(flat.numpy().tobytes()).hexdigest()
        moves = (flat - self._start)[::_STRIDE].tolist()
        return Report(total / len(share), digest, moves, len(flat), self._sent())

    def _join(self, method: Method, inner: Optimizer) -> Optimizer:
        if method.system == "ddp":
            torch.distributed.init_process_group(
                "gloo", init_method=self._url, rank=self._rank, world_size=PEERS
            )
            self._model = DistributedDataParallel(self._model)
            return inner
        options: dict[str, Any] = {"name": str(self._rank), "max_grad_norm": MAX_GRAD_NORM}
        if method.outer:
            options["outer_lr"], options["outer_momentum"] = method.outer
        optimizer = (
            DiLoCo(inner, self._model, self._url, local_steps=method.local_steps, **options)
            if method.system == "diloco"
            else DistributedOptimizer(inner, self._model, self._url, **options)
        )
        optimizer.track(scheduler=self._scheduler)
        return optimizer

    def _flat(self) -> Tensor:
        return nn.utils.parameters_to_vector(self._model.parameters()).detach().cpu()

    def _sent(self) -> int:
        """Asked from here, as the benchmark's own process has no route into the namespaces."""
        if isinstance(self._model, DistributedDataParallel):
            return 0
        headers = {"Authorization": f"Bearer {os.environ['GRADNET_TOKEN']}"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(f"{self._url}/stats", headers=headers)) as reply:
            stats = json.load(reply)
        assert not stats["failed_steps"], "a peer was left out of a step, so the samples differ"
        return int(stats["bytes_received"])


def schedule(step: int, steps: int) -> float:
    """The share of the peak learning rate."""
    warmup = max(1, steps // 20)
    return min((step + 1) / warmup, (steps - step) / (steps - warmup))


def main() -> None:
    method, recipe, text, url = json.loads(sys.argv[2])
    worker = Worker(int(sys.argv[1]), Method(*method), Recipe(*recipe), text, url)
    print(json.dumps("ready"), flush=True)
    for order in map(json.loads, sys.stdin):
        answer = worker.report() if order == "report" else [worker.step() for _ in range(order)]
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
