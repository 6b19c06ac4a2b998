"""One rank of an FSDP2 site with AdamW, whose memory is measured."""

import ctypes
import gc
import hashlib
import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import AdamW

from benchmarks.figures import KIB
from benchmarks.pytorch.tasks import SleepingTask
from benchmarks.pytorch.team import SleepingLayers
from benchmarks.sites.inside import form_site, shard
from benchmarks.sites.jobs import Place
from gradnet.torch import DiLoCo, DistributedOptimizer

_M_MMAP_THRESHOLD = -3
_LOCAL_STEPS = 2
_MOST_STEPS_TO_MEET = 100


class Rank:
    def __init__(self, system: str, layers: SleepingLayers, place: Place) -> None:
        self._width, self._site = layers.width, place.site
        self.model = SleepingTask(layers, place.global_rank).model
        torch.manual_seed(place.global_rank)
        shard(self.model)
        inner = self._inner = AdamW(self.model.parameters())
        reset_peak()  # The whole model, which was built for sharding, is gone by now.
        self._peer: DiLoCo | DistributedOptimizer | None = None
        url, name = place.rendezvous, str(place.site)
        if system == "averaging":
            self._peer = DistributedOptimizer(inner, self.model, url, name=name)
        elif system == "diloco":
            self._peer = DiLoCo(inner, self.model, url, name=name, local_steps=_LOCAL_STEPS)

    def step(self) -> None:
        self.model(torch.randn(2, self._width)).backward()
        if self._peer:
            self._peer.step(scalars={"site": self._site})
        else:
            self._inner.step()
        (self._peer or self._inner).zero_grad()

    def meet(self) -> None:
        """Take steps until one has the gradients of both sites, whose numbers are 0 and 1."""
        assert self._peer
        for _ in range(_MOST_STEPS_TO_MEET):
            self.step()
            if 0 < self._peer.scalars["site"] < 1:
                return
        raise RuntimeError("the sites have not met")


def reset_peak() -> None:
    """Give freed memory back to Linux, and have it count the peak from now on."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def _digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        assert isinstance(parameter, DTensor)
        digest.update(parameter.full_tensor().detach().numpy().tobytes())
    return digest.hexdigest()


def main() -> None:
    # Otherwise glibc keeps freed tensors, and equal runs differ by more than half the model.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 * KIB)
    system, layers, fields = json.loads(sys.argv[1])
    form_site(place := Place(*fields))
    rank = Rank(system, SleepingLayers(*layers), place)
    print(json.dumps("ready"), flush=True)
    for order in map(json.loads, sys.stdin):
        answer = "ready"
        match order:
            case "reset":
                reset_peak()
            case "meet":
                rank.meet()
            case "digest":
                answer = _digest(rank.model)
            case steps:
                for _ in range(steps):
                    rank.step()
        print(json.dumps(answer), flush=True)
