"""Run many seeds of the simulation, or replay one and print all that happens in it."""

import argparse
import dataclasses
import sys
from collections import defaultdict

from tests.simulation.seeds import run_seeds
from tests.simulation.world import World

_DULL = {"layout", "data", "totals", "checksum", "grad_norm", "scale", "version", "channel_id"}
_SETTINGS = ("harmless", "meshed", "size", "stateful", "streamed", "data_set", "bad_place")


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=2000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, help="the one to replay")
    arguments = parser.parse_args()
    if arguments.seed is not None:
        return _replay(World(arguments.seed))
    _, failures = run_seeds(range(arguments.first, arguments.first + arguments.seeds))
    by_reason = defaultdict(list)
    for seed, reason in failures.items():
        by_reason[reason].append(seed)
    for reason, seeds in sorted(by_reason.items()):
        print(f"{len(seeds)} failed with {reason}; seeds {seeds[:5]}")
    print(f"{arguments.seeds - len(failures)} of {arguments.seeds} seeds passed")
    return 1 if failures else 0


def _replay(world):
    print(world.config.model_dump(exclude_unset=True), {s: getattr(world, s) for s in _SETTINGS})
    print("journal:", world.journal is not None)
    try:
        world.run()
    finally:
        for time, who, what in world.clock.trace:
            print(f"{time:.3f} {who} {_brief(what)}")
    return 0


def _brief(value):
    if dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        shown = (f"{name}={_brief(item)}" for name, item in items if item and name not in _DULL)
        return f"{type(value).__name__}({' '.join(shown)})"
    if isinstance(value, tuple):
        return f"({','.join(map(_brief, value))})"
    is_digest = isinstance(value, str) and len(value) == 32 and value.isalnum()
    return value[:4] if is_digest else str(value)


if __name__ == "__main__":
    sys.exit(main())
