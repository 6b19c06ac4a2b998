"""One worker: averages float32 tensors with the others, for as many steps as stdin asks."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import gradnet

Vector = NDArray[np.float32]
Average = Callable[[float], tuple[Sequence[Vector], Sequence[int]]]
"""Takes this worker's weight. Gives the mean of each tensor, and the ranks that are in it."""

JOB = "benchmark"  # Shared with `laggard.py`: another script would count as another job.
_PERIOD = 100_003  # Prime, so that a shard in the wrong place shows.
_MARKS = 4
_ERRORS = {"none": 1e-5, "fp16": 0.01, "bf16": 0.08, "int8": 0.08}
"""For elements below 5: two roundings, up and down, each with the residual of the one before."""
_SPIKE = 2048  # Far above any residual of the patterns, so that top-k has to pick it.
_SPIKE_GAP = 397


class Work(NamedTuple):
    nbytes: int
    tensors: int = 1
    weighted: bool = False
    compression: str = "none"
    """The coordinator's. It decides how results are checked."""
    listen: Sequence[str] = ()
    """Where the first ranks listen."""
    pin: str | None = None
    """The coordinator's fingerprint, if it serves TLS."""

    def weight(self, rank: int) -> float:
        return 1 + 3 * rank if self.weighted else 1


class Gradient:
    """Tensors of unequal sizes that are views of one buffer, as in a DDP bucket."""

    _mark_error = 0.01

    def __init__(self, work: Work, rank: int) -> None:
        length = work.nbytes // 4
        self.buffer = np.resize(_pattern(rank), length + 1)  # The last is for Gloo's weight.
        cuts = np.random.default_rng(0).choice(length - 1, work.tensors - 1, replace=False) + 1
        self.tensors = np.split(self.buffer[:-1], np.sort(cuts))
        starts = np.sort([0, *cuts])
        self._work, self._rank = work, rank
        self._marks = np.linspace(0, length - 1, _MARKS).astype(int)
        owners = np.searchsorted(starts, self._marks, "right") - 1
        self._places = list(zip(owners, self._marks - starts[owners], strict=True))

    def refill(self) -> None:
        self.buffer[:] = np.resize(_pattern(self._rank), len(self.buffer))

    def mark(self, step: int) -> None:
        """Change a few elements, so that no other step's result can pass for this one's."""
        self.buffer[self._marks] = self._mark(step, self._rank)

    def check_marks(self, mean: Sequence[Vector], ranks: Sequence[int], step: int) -> None:
        weight = self._work.weight
        expected = sum(weight(r) * self._mark(step, r) for r in ranks) / sum(map(weight, ranks))
        for tensor, index in self._places:
            error = abs(mean[tensor].item(index) - expected)
            assert error < self._mark_error, "the result is stale"

    def probe(self, average: Average) -> tuple[Sequence[Vector], Sequence[int]]:
        """Take one more step, for `check_rest`."""
        return average(self._work.weight(self._rank))

    def check_rest(self, mean: Sequence[Vector], ranks: Sequence[int]) -> None:
        expected = self._mean(_pattern, ranks)
        flat = np.concatenate(mean) if len(mean) > 1 else mean[0]
        flat[self._marks] = expected[self._marks % _PERIOD]
        for start in range(0, len(flat), _PERIOD):
            part = flat[start : start + _PERIOD]
            error = np.abs(part - expected[: len(part)]).max()
            assert error < _ERRORS[self._work.compression], "the result is wrong"

    def _mark(self, step: int, rank: int) -> float:
        return step % 1000 + rank

    def _mean(self, part: Callable[[int], Vector], ranks: Sequence[int]) -> NDArray[np.float64]:
        parts = np.array([part(rank) for rank in ranks], np.float64)
        return np.asarray(np.average(parts, axis=0, weights=[self._work.weight(r) for r in ranks]))


class RoundedGradient(Gradient):
    """For codecs that round. Marks are no larger than the values with which they share a scale."""

    _mark_error = 1 / 6

    def _mark(self, step: int, rank: int) -> float:
        return (1 + step % 13) * 2 * self._mark_error


class SparseGradient(RoundedGradient):
    """For top-k, under which only large elements are sure to arrive in their own step.

    So the marks are large, and the untimed step adds a spike to every 397th element. Those must
    arrive with the right mean. The rest must be sparse, and lean the way of the true mean.
    """

    _mark_error = _SPIKE / 2

    def probe(self, average: Average) -> tuple[Sequence[Vector], Sequence[int]]:
        self.buffer[:-1:_SPIKE_GAP] = self._spikes(self._rank)
        return super().probe(average)

    def check_rest(self, mean: Sequence[Vector], ranks: Sequence[int]) -> None:
        flat = np.concatenate(mean)
        fraction = float(self._work.compression.removeprefix("topk:"))
        assert np.count_nonzero(flat) < 3 * fraction * len(flat), "the result is not sparse"
        error = np.abs(flat[::_SPIKE_GAP] - self._mean(self._spikes, ranks)).max()
        assert error < _SPIKE / 2, "the result is wrong"
        flat[::_SPIKE_GAP] = flat[self._marks] = 0
        expected = self._mean(_pattern, ranks)
        for start in range(0, len(flat) - _PERIOD + 1, _PERIOD):
            assert flat[start : start + _PERIOD] @ expected > 0, "the result is wrong"

    def _spikes(self, rank: int) -> Vector:
        count = len(self.buffer[:-1:_SPIKE_GAP])
        return _SPIKE * (2 + 14 * np.random.default_rng(rank).random(count, np.float32))


def gradient_for(work: Work, rank: int) -> Gradient:
    if work.compression == "none":
        return Gradient(work, rank)
    return (RoundedGradient if work.compression in _ERRORS else SparseGradient)(work, rank)


def with_gradnet(peer: gradnet.Peer, gradient: Gradient) -> Average:
    def average(weight: float) -> tuple[Sequence[Vector], Sequence[int]]:
        result = peer.aggregate(gradient.tensors, weight=weight)
        assert result.included
        return result.gradients, [int(name) for name in result.contributors]

    return average


def with_gloo(store: str, rank: int, count: int, gradient: Gradient, weighted: bool) -> Average:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count)
    # In place and in one call, as is fastest for Gloo.
    buffer = torch.from_numpy(gradient.buffer if weighted else gradient.buffer[:-1])

    def average(weight: float) -> tuple[Sequence[Vector], Sequence[int]]:
        if weighted:
            gradient.buffer[-1] = 1
            buffer.mul_(weight)
        dist.all_reduce(buffer)
        buffer.div_(gradient.buffer.item(-1) if weighted else count)
        return gradient.tensors, range(count)

    return average


def _pattern(rank: int) -> Vector:
    return np.random.default_rng(rank).standard_normal(_PERIOD, np.float32)


def main() -> None:
    system, url, rank, count, fields = json.loads(sys.argv[1])
    work = Work(*fields)
    gradient, weight, steps = gradient_for(work, rank), work.weight(rank), itertools.count()
    if system == "gradnet":
        listen, pin = work.listen[rank] if rank < len(work.listen) else None, work.pin
        peer = gradnet.connect(url, name=str(rank), job=JOB, listen=listen, tls_fingerprint=pin)
        average = with_gradnet(peer, gradient)
    else:
        average = with_gloo(url, rank, count, gradient, work.weighted)
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        ends = []
        for step in itertools.islice(steps, json.loads(line)):
            gradient.mark(step)
            mean, ranks = average(weight)
            ends.append(time.monotonic())
            gradient.check_marks(mean, ranks, step)
        # Untimed: checking must not take a core from a worker that is behind.
        gradient.check_rest(*gradient.probe(average))
        gradient.refill()
        print(json.dumps(ends), flush=True)


if __name__ == "__main__":
    main()
