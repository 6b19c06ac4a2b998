"""The time and memory to read a CSV file, compared with numpy.loadtxt."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from benchmarks.figures import MIB, Figure, memory_of
from gradnet.train.data import read_table

FEATURES = 10
SMALL, LARGE = 100_000, 1_000_000
MOST_GROWTH = 15


class Cost(NamedTuple):
    seconds: float
    nbytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s and {self.nbytes / MIB:.0f} MiB"


def loading() -> Iterator[Figure]:
    header = ",".join([*(f"x{index}" for index in range(FEATURES)), "y"]) + "\n"
    values = np.random.default_rng(0).normal(size=(SMALL, FEATURES + 1))
    body = "".join(",".join(f"{value:.6f}" for value in row) + "\n" for row in values.tolist())
    costs = []
    with TemporaryDirectory() as directory:
        path = Path(directory) / "table.csv"
        for rows in (SMALL, LARGE):
            path.write_text(header + body * (rows // SMALL))
            costs.append(_cost(_ours, path))
            measured = f"{costs[-1]}, numpy.loadtxt {_cost(_loadtxt, path)}"
            yield Figure(f"reading {rows:,} rows of {FEATURES + 1} numbers", measured)
        path.write_text(path.read_text().replace(",", ";").replace(".", ","))
        yield Figure("the same with semicolons and decimal commas", str(_cost(_ours, path)))
    slower, larger = (large / small for small, large in zip(*costs, strict=True))
    yield Figure(
        f"reading {LARGE // SMALL}x the rows",
        f"{slower:.1f}x the time, {larger:.1f}x the memory",
        f"at most {MOST_GROWTH}x",
        max(slower, larger) <= MOST_GROWTH,
    )


def _ours(path: Path) -> object:
    return read_table(path, label="y")


def _loadtxt(path: Path) -> object:
    return np.loadtxt(path, delimiter=",", skiprows=1)


def _cost(read: Callable[[Path], object], path: Path) -> Cost:
    """In a fresh process, so that the peak is this reading's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, read, path).result()


def _measure(read: Callable[[Path], object], path: Path) -> Cost:
    before, began = memory_of(os.getpid(), "VmRSS"), time.perf_counter()
    read(path)
    return Cost(time.perf_counter() - began, memory_of(os.getpid(), "VmHWM") - before)
