"""Runs many seeds, on all cores."""

import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.world import World

_SLICE = 50


def run_seeds(seeds):
    """Return how often each situation came up, and by seed why it failed."""
    seen, failures = Counter(), {}
    slices = [seeds[start : start + _SLICE] for start in range(0, len(seeds), _SLICE)]
    workers = min(len(slices), os.cpu_count() or 1, 8)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for more_seen, more_failures in pool.map(_run_slice, slices):
            seen += more_seen
            failures |= more_failures
    return seen, failures


def _run_slice(seeds):
    seen, failures = Counter(), {}
    for seed in seeds:
        try:
            seen.update(World(seed).run().checks.seen)
        except Exception as error:
            failures[seed] = f"{type(error).__name__}: {error}".splitlines()[0]
    return seen, failures
