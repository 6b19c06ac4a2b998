"""One worker: averages tensors with the others, for as many steps as stdin asks."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import gradnet

Vector = NDArray[Any]
Mean = tuple[Sequence[Vector], Sequence[int]]
"""The mean of each tensor, and the ranks that are in it."""
Average = Callable[[float], Mean]
"""Takes this worker's weight."""

JOB = "benchmark"  # Shared with `laggard.py`: another script would count as another job.
_PERIOD = 100_003  # Prime, so that a shard in the wrong place shows.
_MARKS = 4
_DTYPES = {"float32": np.dtype(np.float32), "bfloat16": np.dtype(ml_dtypes.bfloat16)}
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
    dtype: str = "float32"

    @property
    def rounding(self) -> str:
        """The codec whose errors a result may have."""
        return (
            "bf16" if (self.dtype, self.compression) == ("bfloat16", "none") else self.compression
        )

    def weight(self, rank: int) -> float:
        return 1 + 3 * rank if self.weighted else 1


class Gradient:
    """Tensors of unequal sizes that are views of one buffer, as in a DDP bucket."""

    _mark_error = 0.01

    def __init__(self, work: Work, rank: int) -> None:
        self._pattern = _pattern(rank).astype(_DTYPES[work.dtype])
        length = work.nbytes // self._pattern.itemsize
        self.buffer = np.resize(self._pattern, length + 1)  # The last is for Gloo's weight.
        cuts = np.random.default_rng(0).choice(length - 1, work.tensors - 1, replace=False) + 1
        self.tensors = np.split(self.buffer[:-1], np.sort(cuts))
        starts = np.sort([0, *cuts])
        self._work, self._rank = work, rank
        self._marks = np.linspace(0, length - 1, _MARKS).astype(int)
        owners = np.searchsorted(starts, self._marks, "right") - 1
        self._places = list(zip(owners, self._marks - starts[owners], strict=True))

    def refill(self) -> None:
        for start in range(0, len(self.buffer), _PERIOD):
            part = self.buffer[start : start + _PERIOD]
            part[:] = self._pattern[: len(part)]

    def mark(self, step: int) -> None:
        """Change a few elements, so that no other step's result can pass for this one's."""
        self.buffer[self._marks] = self._mark(step, self._rank)

    def check_marks(self, mean: Sequence[Vector], ranks: Sequence[int], step: int) -> None:
        weight = self._work.weight
        expected = sum(weight(r) * self._mark(step, r) for r in ranks) / sum(map(weight, ranks))
        for tensor, index in self._places:
            error = abs(mean[tensor].item(index) - expected)
            assert error < self._mark_error, "the result is stale"

    def check_whole(self, last: Mean, average: Average) -> None:
        """Check every element of the last result. A subclass may take a step of its own instead."""
        mean, ranks = last
        expected = self._mean(_pattern, ranks)
        flat = np.concatenate(mean) if len(mean) > 1 else mean[0]
        for start in range(0, len(flat), _PERIOD):
            part = flat[start : start + _PERIOD]
            errors = np.abs(part.astype(np.float64) - expected[: len(part)])
            errors[self._marks[self._marks // _PERIOD == start // _PERIOD] - start] = 0
            assert errors.max() < _ERRORS[self._work.rounding], "the result is wrong"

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

    So the marks are large, and an untimed step adds a spike to every 397th element. Those must
    arrive with the right mean. The rest must be sparse, and lean the way of the true mean.
    """

    _mark_error = _SPIKE / 2

    def check_whole(self, last: Mean, average: Average) -> None:
        self.buffer[:-1:_SPIKE_GAP] = self._spikes(self._rank)
        mean, ranks = average(self._work.weight(self._rank))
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
    if work.rounding == "none":
        return Gradient(work, rank)
    return (RoundedGradient if work.rounding in _ERRORS else SparseGradient)(work, rank)


def with_gradnet(peer: gradnet.Peer, gradient: Gradient) -> Average:
    def average(weight: float) -> Mean:
        result = peer.aggregate(gradient.tensors, weight=weight)
        assert result.included
        return result.gradients, [int(name) for name in result.contributors]

    return average


def with_gloo(store: str, rank: int, count: int, gradient: Gradient, weighted: bool) -> Average:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count)
    # In place and in one call, as is fastest for Gloo.
    array = gradient.buffer if weighted else gradient.buffer[:-1]
    buffer = torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))

    def average(weight: float) -> Mean:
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
        average = with_gradnet(gradnet.connect(url, name=str(rank), job=JOB), gradient)
    else:
        average = with_gloo(url, rank, count, gradient, work.weighted)
    print(json.dumps("ready"), flush=True)
    last: Mean | None = None
    for line in sys.stdin:
        if last:  # Only now, as checking must not take a core from a worker that is still timed.
            gradient.check_whole(last, average)
            gradient.refill()
        ends, last = [], None
        for step in itertools.islice(steps, json.loads(line)):
            gradient.mark(step)
            last = average(weight)
            ends.append(time.monotonic())
            gradient.check_marks(*last, step)
        print(json.dumps(ends), flush=True)


if __name__ == "__main__":
    main()
