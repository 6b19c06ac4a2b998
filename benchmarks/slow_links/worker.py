"""One worker: it joins the group for the job it is given. On a line each, it trains and leaves."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW

from benchmarks.pytorch.model import Transformer
from benchmarks.pytorch.tasks import schedule
from benchmarks.slow_links.jobs import BATCH, CONTEXT, Entrant, Job, Outcome
from benchmarks.slow_links.systems import Learner, Place, joined

_POINTS = 16
_HELD_OUT_WINDOWS = 2048


class StandIn(nn.Module):
    """The model's parameters, with fixed random gradients that take `seconds` and little CPU."""

    def __init__(self, model: nn.Module, seconds: float, rank: int) -> None:
        super().__init__()
        self.weights, self._seconds = nn.ParameterList(model.parameters()), seconds
        torch.manual_seed(rank)
        self._gradients = [torch.randn(parameter.numel()) for parameter in self.weights]

    def forward(self, _: Tensor) -> Tensor:
        time.sleep(self._seconds)
        pairs = zip(self.weights, self._gradients, strict=True)
        return torch.stack([weight.flatten() @ gradient for weight, gradient in pairs]).sum()


def train(job: Job, place: Place, text: str, wait: Callable[[], object]) -> Outcome:
    """Accumulated batches are computed as one. Models are copied on the way, and scored later."""
    entrant, real = job.entrant, job.batch_seconds is None
    with np.load(text) as texts:
        training = torch.from_numpy(texts["training"]).unfold(0, CONTEXT + 1, 1)
        held_out = torch.from_numpy(texts["held_out"]).unfold(0, CONTEXT + 1, CONTEXT)
    rng, rows = np.random.default_rng([job.seed, place.rank]), BATCH * entrant.accumulation
    torch.manual_seed(job.seed)
    model: nn.Module = Transformer(job.width, job.layers, CONTEXT)
    if job.batch_seconds is not None:
        model, rows = StandIn(model, job.batch_seconds * entrant.accumulation, place.rank), 1
    adamw = partial(AdamW, betas=(0.9, 0.95), weight_decay=0.1)
    inner = (SGD if job.light else adamw)(model.parameters(), entrant.lr, fused=True)
    examined = {job.steps * n // _POINTS for n in range(1, _POINTS + 1) if real and not place.rank}
    copies, marks = [], []
    with joined(entrant, Learner(model, inner, None if job.light else 1.0), place) as member:
        wait()
        began = time.monotonic()
        for step in range(1, job.steps + 1):
            inner.param_groups[0]["lr"] = entrant.lr * schedule(step - 1, job.steps)
            member.forward(training[rng.integers(len(training), size=rows)].long()).backward()
            member.step()
            inner.zero_grad()
            if step in examined:
                copies.append((step, member.shared()))
            if step in (job.steps // 2, job.steps):
                link = psutil.net_io_counters(pernic=True)["eth0"]
                marks.append(np.array([time.monotonic(), link.bytes_sent + link.bytes_recv]))
        wait()  # The coordinator's stats are those of a run that still has its peers.
    seconds, nbytes = ((marks[1] - marks[0]) / (job.steps - job.steps // 2)).tolist()
    windows = held_out[:: len(held_out) // _HELD_OUT_WINDOWS].long()
    losses = [(step, _score(model, weights, windows)) for step, weights in copies]
    extra = max(0.0, marks[1][0] - began - job.steps * seconds)
    return Outcome(seconds, nbytes, losses, sum(map(Tensor.numel, model.parameters())), extra)


@torch.no_grad()
def _score(model: nn.Module, weights: list[Tensor], windows: Tensor) -> float:
    for parameter, tensor in zip(model.parameters(), weights, strict=True):
        parameter.copy_(tensor)
    total = sum(model(part).item() * len(part) for part in torch.split(windows, 128))
    return float(total / len(windows))


def main() -> None:
    def wait() -> None:
        print(json.dumps("ready"), flush=True)
        sys.stdin.readline()

    torch.set_flush_denormal(True)  # Moments that decay to nothing would slow any system down.
    (entrant, *job), place, text = json.loads(sys.argv[1])
    outcome = train(Job(Entrant(*entrant), *job), Place(*place), text, wait)
    print(json.dumps(outcome), flush=True)
    sys.stdin.readline()


if __name__ == "__main__":
    main()
