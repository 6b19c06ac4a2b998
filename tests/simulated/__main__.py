"""Run many seeds of the simulation, or replay one and print all that happens in it."""

import argparse
import dataclasses
import gc
import logging
import multiprocessing
import os
import sys

from tests.simulated.world import World, try_seed

_DULL = {"layout", "data", "totals", "checksum", "grad_norm", "norms", "sketch", "limits", "job"}
_DULL |= {"version", "channel_id", "heartbeat_interval", "heartbeat_timeout", "instances", "measures"}
_FEATURES = ("harmless", "sharded", "size", "stateful", "large", "samples", "bad_place", "proxied")


def main():
    parser = argparse.ArgumentParser("python -m tests.simulated", description=__doc__)
    parser.add_argument("--seeds", type=int, default=2000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="in so many processes")
    parser.add_argument("--seed", type=int, help="the one to replay")
    arguments = parser.parse_args()
    if arguments.seed is not None:
        return _replay(World(arguments.seed))
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    failed = seconds = 0
    with multiprocessing.get_context("spawn").Pool(arguments.jobs, gc.freeze) as pool:
        outcomes = pool.imap(try_seed, seeds, chunksize=20)
        for done, (seed, failure, spent) in enumerate(outcomes, 1):
            failed, seconds = failed + bool(failure), seconds + spent
            if failure:
                print(f"seed {seed} failed with {failure}", flush=True)
            if done % 1000 == 0 or done == len(seeds):
                pace = f"{1000 * seconds / done:.0f} ms of CPU each"
                print(f"seeds {seeds[0]} to {seed}: {failed} of {done} failed; {pace}", flush=True)
    return 1 if failed else 0


def _replay(world):
    print(world.config.model_dump(exclude_defaults=True))
    print({name: getattr(world, name) for name in _FEATURES})
    try:
        world.run(logging.INFO)
    finally:
        for when, who, what in world.clock.trace:
            print(f"{when:.3f} {who} {_brief(what)}")
    return 0


def _brief(value):
    if dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        shown = (f"{name}={_brief(item)}" for name, item in items if item and name not in _DULL)
        return f"{type(value).__name__}({' '.join(shown)})"
    if isinstance(value, tuple):
        return f"({','.join(map(_brief, value))})"
    if isinstance(value, float):
        return f"{value:.3g}"
    is_digest = isinstance(value, str) and len(value) == 32 and value.isalnum()
    return value[:4] if is_digest else str(value)


if __name__ == "__main__":
    sys.exit(main())
