"""A model whose weights count how often each sample was trained on.

It needs a coordinator with `aggregation="sum"`. As a program, `URL SHARDS NAME [STEPS]` waits for a
line, and trains for two epochs, or hangs after so many batches. With 0 shards its loader is a
`DataLoader` with workers.
"""

import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from gradnet.torch import DistributedOptimizer, LeaseLoader, LeaseSampler

SAMPLES = 103


class Counter:
    def __init__(self, url, name, *, wrap=DistributedOptimizer, loading=None, size=5, **options):
        self.name, self.size = name, size
        self.model = nn.Embedding.from_pretrained(torch.zeros(SAMPLES, 1), freeze=False)
        inner = torch.optim.SGD(self.model.parameters(), lr=1)
        self.optimizer = wrap(inner, self.model, url, name=name, **options)
        sampler = LeaseSampler(self.optimizer, range(SAMPLES), size)
        self.loader = DataLoader(range(SAMPLES), batch_sampler=sampler, **loading or {})

    def stream(self, source, **options):
        self.loader = LeaseLoader(self.optimizer, source, self.size, **options)
        return self

    def stream_shards(self, count):
        """Shard n has every `count`-th row from n on. `opened` lists each shard that is read."""
        self.opened = []

        def read(shard):
            self.opened.append(shard)
            yield from range(shard, SAMPLES, count)

        return self.stream(range(count), read=read)

    @property
    def spent(self):
        """With the sampler: the rows that a checkpoint would not train on in its epoch."""
        if not (data := self.optimizer.state_dict()["gradnet"]["position"]["data"]):
            return set()
        order = np.random.RandomState([0, self.optimizer.epoch]).permutation(SAMPLES)
        left = {order[place % SAMPLES] for places in data["todo"] for place in range(*places)}
        return set(range(SAMPLES)) - left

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


@pytest.fixture
def counter(stopped_later):
    return lambda hub, name="a", **options: stopped_later(Counter(hub.url, name, **options))


@pytest.fixture
def hub(coordinator):
    return coordinator(aggregation="sum")


def assert_counts(expected, *counters):
    for counter in counters:
        assert counter.counts.tolist() == [expected] * SAMPLES


def trained_on(hub):
    return sum(record["weight"] for record in hub.get("/steps") if record["committed"])


def main(url, shards, name, steps=-1):
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much more of PyTorch.
    input()
    counter = Counter(url, name, size=2, loading={"num_workers": 2, "prefetch_factor": 2})
    if int(shards):
        counter.stream_shards(int(shards))
    for number, rows in enumerate(counter.batches(2)):
        if number == int(steps):
            print("hanging")
            input()
        counter.step(rows)
        assert counter.counts.max() - counter.counts.min() <= 1, "epochs are mixed"
    print("counts:", counter.counts.unique().tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
