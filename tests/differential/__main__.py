"""Run generated training loops on gradnet and in one process, or replay one of them."""

import argparse
import dataclasses
import gc
import logging
import sys
import time
import traceback
from collections import Counter

import torch

from tests.differential.compare import EQUAL, compare
from tests.differential.habits import generate


def main():
    parser = argparse.ArgumentParser("python -m tests.differential", description=__doc__)
    parser.add_argument("--seeds", type=int, default=2000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="replay only this seed, and print its habits")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.seed is not None:
        return _replay(generate(arguments.seed))
    return _sweep(range(arguments.first, arguments.first + arguments.seeds))


def _sweep(seeds):
    logging.disable()
    outcomes, failed = Counter(), 0
    for done, seed in enumerate(seeds, 1):
        try:
            outcomes[compare(generate(seed))] += 1
        except Exception as error:
            failed += 1
            words = "".join(traceback.format_exception_only(error)).split()
            print(f"seed {seed} failed with", *words, flush=True)
        if done == 1:
            gc.freeze()  # By now all is imported. The search for untracked schedulers skips that.
        if done % 250 == 0 or done == len(seeds):
            equal, pace = outcomes[EQUAL], f"{1000 * time.process_time() / done:.0f} ms of CPU each"
            counts = f"{equal} equal, {done - equal - failed} refused, {failed} failed"
            print(f"up to seed {seed}: {counts}; {pace}", flush=True)
    for cause, count in outcomes.most_common():
        if cause != EQUAL:
            print(f"refused for {cause}: {count}")
    return 1 if failed else 0


def _replay(habits):
    """The habits are the same each time. Who takes part in which step may not be."""
    for field in dataclasses.fields(habits):
        if value := getattr(habits, field.name):
            print(f"{field.name}: {value}")
    outcome = compare(habits)
    print(outcome if outcome == EQUAL else f"refused for {outcome}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
