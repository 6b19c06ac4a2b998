"""The data, the model and the faults that the scripts share."""

import os
import signal
import time

import torch
from torch import nn

from tests.support.waiting import until

ROWS = 52
"""With 16 rows to a step, an epoch has three full steps and one of four rows."""


class Rows(torch.utils.data.Dataset):
    def __init__(self, count=ROWS, seed=0, flipped=False):
        self.x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
        self.labels = (self.x[:, 0] * self.x[:, 1] + self.x[:, 2] > 0).long() ^ flipped

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return {"x": self.x[row], "labels": self.labels[row], "row": row}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(Rows())


class Network(nn.Module):
    """It notes which rows it sees, so that tests can tell who did which work."""

    def __init__(self, seed=0, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        self.dropout = dropout
        self.trained, self.evaluated, self.masks = [], [], []

    def forward(self, x, labels, row):
        (self.trained if self.training else self.evaluated).append(row.tolist())
        if self.dropout and self.training:
            mask = nn.functional.dropout(torch.ones(32), self.dropout)
            self.masks.append(mask.tolist())
        if not self.training:
            time.sleep(0.03)  # Quicker batches wouldn't be worth sharing out.
        logits = self.layers(x)
        return {"loss": nn.functional.cross_entropy(logits.float(), labels), "logits": logits}

    def report(self, **more):
        notes = {"trained": self.trained, "evaluated": self.evaluated, "masks": self.masks}
        return {"weights": self.layers.state_dict(), **notes, **more}


class Gate:
    """A script that calls it waits there until the test opens it."""

    def __init__(self, path):
        self._reached, self._open = path.with_suffix(".reached"), path.with_suffix(".open")

    def __call__(self, *_):
        self._reached.touch()
        until(self._open.exists)

    def until_reached(self):
        until(self._reached.exists)

    def open(self):
        self._open.touch()


def die_if(condition):
    if condition:
        os.kill(os.getpid(), signal.SIGKILL)
