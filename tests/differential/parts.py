"""What the script for gradnet and the script for one process share. It is all plain PyTorch."""

import copy
import math
import random
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import nn, optim
from torch.func import functional_call
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.differential.habits import STEPS

MAX_NORM = 1.5  # Some steps' gradients are above it, and some below.
SELDOM = 3  # Steps between two calls of a scheduler that is stepped seldom.


class Batch(NamedTuple):
    inputs: torch.Tensor
    uses_extra: bool
    overflows: bool

    @property
    def size(self):
        return len(self.inputs)


def batches_of(habits, peer, step):
    """The micro-batches on which `peer` trains when `step` steps are done."""
    batches = [_batch(habits, peer, step, number) for number in range(habits.micro_batches)]
    if (event := habits.overflow) and event.step == step and event.peer in (peer, "everyone"):
        batches[0] = batches[0]._replace(overflows=True)
    return batches


@lru_cache
def _batch(habits, *key):
    rng = random.Random(repr((habits.seed, *key)))
    rows = [[rng.gauss() for _ in range(4)] for _ in range(rng.randint(3, 9))]
    uses_extra = not habits.unused or rng.random() < 0.25
    return Batch(torch.tensor(rows, dtype=torch.float64), uses_extra, overflows=False)


class Model(nn.Module):
    def __init__(self, buffers):
        super().__init__()
        norm = nn.BatchNorm1d(6) if "statistics" in buffers else nn.Identity()
        self.first = nn.Sequential(nn.Linear(4, 6, bias=False), norm, nn.Tanh())
        self.middle, self.head, self.extra = nn.Linear(6, 6), nn.Linear(6, 2), nn.Linear(6, 2)
        self.register_buffer("gain", torch.rand(6) + 0.5 if "constant" in buffers else None)
        self.register_buffer("passes", torch.tensor(0) if "counter" in buffers else None)
        self.double()

    def forward(self, batch):
        """Each sample's loss."""
        if self.training and self.passes is not None:
            self.passes += 1
        hidden = self.middle(self.first(batch.inputs)).tanh()
        if self.gain is not None:
            hidden = hidden * self.gain
        outputs = self.head(hidden) + (self.extra(hidden) if batch.uses_extra else 0)
        losses = (outputs - batch.inputs[:, :2]).square().sum(1)
        return losses * math.inf if batch.overflows else losses


class Parts:
    """A model with its optimizers and schedulers, and the things that a loop does to them."""

    def __init__(self, habits, seed):
        torch.manual_seed(seed)
        self.habits = habits
        self.model = Model(habits.buffers)
        self.optimizers = _optimizers(habits.optimizer, self.model)
        self.schedulers = []
        self.average = None
        if habits.hook == "moving average":
            self.average = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
        self._first_rates = self._rates()

    def schedule(self, optimizers):
        if self.habits.scheduling not in ("", "by hand"):
            self.schedulers = [_scheduler(self.habits, optimizer) for optimizer in optimizers]

    def in_turn(self, things, turn):
        """Those of the optimizers or schedulers that a step is for."""
        return things[turn : turn + 1] if self.habits.turns else things

    def prepare(self, step):
        """Do what a loop does by the number of steps that are done."""
        self.model.middle.requires_grad_(step not in self.habits.frozen)
        if self.habits.scheduling == "by hand":
            for group, rate in zip(self._groups(), self._first_rates, strict=True):
                group["lr"] = rate / (1 + step // 2)
        elif self.habits.scheduling == "by argument":
            for scheduler in self.schedulers:
                scheduler.step(step / 3)

    def clip(self, optimizers):
        parameters = [p for each in optimizers for g in each.param_groups for p in g["params"]]
        if self.habits.clipping.startswith("values"):
            nn.utils.clip_grad_value_(parameters, 0.1)
        else:
            nn.utils.clip_grad_norm_(parameters, MAX_NORM)

    def after_update(self, *_):
        if self.average:
            self.average.update_parameters(self.model)
        elif self.habits.hook == "clamp":
            self.model.head.weight.data.clamp_(-0.3, 0.3)

    @torch.no_grad()
    def evaluate(self, peer, buffers=None):
        """The loss of each of that peer's held-out samples, perhaps with other buffers."""
        batch = _batch(self.habits, peer, "held out")
        losses = functional_call(self.model.eval(), buffers or {}, (batch,))
        self.model.train()
        return losses

    def snapshot(self):
        state = {
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self.optimizers],
            "moving average": self.average.state_dict() if self.average else {},
            "rates": self._rates(),
        }
        return copy.deepcopy(state)

    def _groups(self):
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _rates(self):
        return [group["lr"] for group in self._groups()]


def _optimizers(kind, model):
    everything = list(model.parameters())
    matrices, vectors = ([p for p in everything if p.dim() == dim] for dim in (2, 1))
    match kind:
        case "sgd":
            return [optim.SGD(everything, 0.05, momentum=0.9, weight_decay=0.01)]
        case "adam":
            return [optim.Adam(everything, 0.02, amsgrad=True)]
        case "adamw":
            return [optim.AdamW(everything, 0.02, weight_decay=0.1)]
        case "rmsprop":
            return [optim.RMSprop(everything, 0.005, momentum=0.5)]
        case "adagrad":
            return [optim.Adagrad(everything, 0.05, lr_decay=0.1)]
        case "groups":
            groups = [{"params": matrices}, {"params": vectors, "lr": 0.05, "weight_decay": 0}]
            return [optim.AdamW(groups, 0.02)]
        case "muon and adamw":
            return [optim.Muon(matrices, 0.02, ns_steps=2), optim.AdamW(vectors, 0.01)]
        case "two":
            body = [*model.first.parameters(), *model.middle.parameters()]
            heads = [*model.head.parameters(), *model.extra.parameters()]
            return [optim.Adam(body, 0.02), optim.SGD(heads, 0.05, momentum=0.9)]


def _scheduler(habits, optimizer):
    match habits.scheduling, habits.schedule:
        case "by argument", _:
            return lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2)
        case "plateau", _:
            return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.2)
        case _, "exponential":
            return lr_scheduler.ExponentialLR(optimizer, 0.9)
        case _, "cosine":
            return lr_scheduler.CosineAnnealingLR(optimizer, 2 * STEPS)
        case _, "lambda":
            return lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        case _, "sequential":
            warm_up = lr_scheduler.LinearLR(optimizer, 0.2, total_iters=3)
            decay = lr_scheduler.ExponentialLR(optimizer, 0.8)
            return lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [3])
        case _, "one cycle":
            cycles = habits.optimizer not in ("adagrad", "muon and adamw")
            return lr_scheduler.OneCycleLR(optimizer, 0.03, 2 * STEPS, cycle_momentum=cycles)
