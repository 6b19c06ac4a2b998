"""A model whose weights count how often each sample was trained on.

It needs a coordinator with `aggregation="sum"`. As a program, `URL NAME [STEPS]` waits for a line,
and trains on a loader with workers for two epochs, or hangs after so many batches.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

from gradnet.torch import DistributedOptimizer, LeaseSampler

SAMPLES = 103


class Counter:
    def __init__(self, url, name, *, wrap=DistributedOptimizer, loading=None, size=5, **options):
        self.name = name
        self.model = nn.Embedding.from_pretrained(torch.zeros(SAMPLES, 1), freeze=False)
        inner = torch.optim.SGD(self.model.parameters(), lr=1)
        self.optimizer = wrap(inner, self.model, url, name=name, **options)
        sampler = LeaseSampler(self.optimizer, range(SAMPLES), size)
        self.loader = DataLoader(range(SAMPLES), batch_sampler=sampler, **loading or {})

    @property
    def counts(self):
        return self.model.weight.detach().flatten()

    def batches(self, epochs):
        while self.optimizer.epoch < epochs:
            yield from self.loader

    def backward(self, rows):
        (-self.model(rows).sum()).backward()

    def step(self, rows):
        self.backward(rows)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, epochs):
        for rows in self.batches(epochs):
            self.step(rows)
        return self

    def stop(self):
        self.optimizer.close()


def main(url, name, steps=-1):
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much more of PyTorch.
    input()
    counter = Counter(url, name, size=2, loading={"num_workers": 2, "prefetch_factor": 2})
    for number, rows in enumerate(counter.batches(2)):
        if number == int(steps):
            print("hanging")
            input()
        counter.step(rows)
        assert counter.counts.max() - counter.counts.min() <= 1, "epochs are mixed"
    print("counts:", counter.counts.unique().tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
