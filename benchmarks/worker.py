"""One worker: averages a float32 vector with the others, for as many steps as stdin asks."""

import json
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

import gradnet

Vector = NDArray[np.float32]
Average = Callable[[Vector], tuple[Vector, Sequence[int]]]
"""Gives the mean, and the ranks that are in it. It may overwrite its argument."""

_PERIOD = 100_003  # Prime, so that a shard in the wrong place shows.


def with_gradnet(url: str, rank: int, count: int) -> Average:
    peer = gradnet.connect(url, name=str(rank))

    def average(vector: Vector) -> tuple[Vector, Sequence[int]]:
        result = peer.aggregate(vector)
        assert result.included
        return result.gradients, [int(name) for name in result.contributors]

    return average


def with_gloo(store: str, rank: int, count: int) -> Average:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count)

    def average(vector: Vector) -> tuple[Vector, Sequence[int]]:
        tensor = torch.from_numpy(vector)  # In place, as is fastest for Gloo.
        dist.all_reduce(tensor)
        tensor /= count
        return vector, range(count)

    return average


def pattern(rank: int) -> Vector:
    return np.random.default_rng(rank).standard_normal(_PERIOD, np.float32)


def check(mean: Vector, ranks: Sequence[int]) -> None:
    expected = np.array([pattern(rank) for rank in ranks], np.float64).sum(axis=0) / len(ranks)
    for start in range(0, len(mean), _PERIOD):
        part = mean[start : start + _PERIOD]
        assert np.abs(part - expected[: len(part)]).max() < 1e-5, "the result is wrong"


def main() -> None:
    system, rendezvous = sys.argv[1:3]
    rank, count, nbytes = map(int, sys.argv[3:])
    average = {"gradnet": with_gradnet, "gloo": with_gloo}[system](rendezvous, rank, count)
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        vector, ends = np.resize(pattern(rank), nbytes // 4), []
        for _ in range(json.loads(line)):
            mean, ranks = average(vector)
            ends.append(time.monotonic())
        average(vector)  # Untimed: checking must not take a core from a worker that is behind.
        check(mean, ranks)
        print(json.dumps(ends), flush=True)


if __name__ == "__main__":
    main()
