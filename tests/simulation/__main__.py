"""Run many seeds of the simulation, or replay one and print all that happens in it."""

import argparse
import dataclasses
import logging
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.patches import patched
from tests.simulation.world import World, try_seeds

_SEEDS_PER_TASK = 25
_HIDDEN = {
    *("layout", "data", "totals", "checksum", "grad_norm", "norms", "sketch", "measures"),
    *("limits", "job", "version", "channel_id", "instances"),
    *("heartbeat_interval", "heartbeat_timeout"),
}
"""A replay leaves these out of the messages that it prints."""
_FEATURES = ("harmless", "sharded", "size", "stateful", "large", "samples", "bad_place", "proxied")


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=2000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many processes")
    parser.add_argument("--seed", type=int, help="replay only this seed")
    arguments = parser.parse_args()
    if arguments.seed is not None:
        return _replay(World(arguments.seed))
    return _sweep(range(arguments.first, arguments.first + arguments.seeds), arguments.jobs)


def _sweep(seeds, jobs):
    slices = [seeds[at : at + _SEEDS_PER_TASK] for at in range(0, len(seeds), _SEEDS_PER_TASK)]
    done = failed = seconds = 0
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context) as pool:
        for part, (_, failures, spent) in zip(slices, pool.map(try_seeds, slices), strict=True):
            done, failed, seconds = done + len(part), failed + len(failures), seconds + spent
            for seed, failure in failures.items():
                print(f"seed {seed} failed with {failure}", flush=True)
            if done % 500 == 0 or done == len(seeds):
                pace = f"{1000 * seconds / done:.0f} ms of CPU each"
                print(f"up to seed {part[-1]}: {failed} of {done} failed; {pace}", flush=True)
    return 1 if failed else 0


def _replay(world):
    """Print the settings and the trace. "a >" marks what a sends, and "a <" what is sent to a."""
    print(world.config.model_dump(exclude_defaults=True))
    print({name: getattr(world, name) for name in _FEATURES})
    try:
        with patched(logging.INFO):
            world.run()
    finally:
        for when, who, what in world.clock.trace:
            print(f"{when:.3f} {who} {_brief(what)}")
    return 0


def _brief(value):
    if dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        shown = (f"{name}={_brief(item)}" for name, item in items if item and name not in _HIDDEN)
        return f"{type(value).__name__}({' '.join(shown)})"
    if isinstance(value, tuple):
        return f"({','.join(map(_brief, value))})"
    if isinstance(value, float):
        return f"{value:.3g}"
    is_digest = isinstance(value, str) and len(value) == 32 and value.isalnum()
    return value[:4] if is_digest else str(value)


if __name__ == "__main__":
    sys.exit(main())
