"""`python -m benchmarks [NAME ...]`: run the benchmarks, and print each figure by its target."""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks import crowd, exchange, journal, load, loading, recovery, trainer, unequal
from benchmarks.chaos.faults import chaos
from benchmarks.figures import Figure, report
from benchmarks.footprint import footprint
from benchmarks.pytorch import step
from benchmarks.rows import TABLES
from benchmarks.training.accuracy import accuracy

BENCHMARKS: dict[str, Callable[[], Iterator[Figure]]] = {
    **{name: partial(exchange.table, name) for name in TABLES},
    "crowd": crowd.crowd,
    "memory": load.memory,
    "health": load.health,
    "recovery": recovery.recovery,
    "journal": journal.journal,
    "unequal": unequal.unequal,
    "chaos": chaos,
    "trainer": trainer.trainer,
    **{name: partial(step.table, name) for name in step.TABLES},
    "accuracy": accuracy,
    "loading": loading.loading,
    "footprint": footprint,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"no benchmark {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    return report(figure for name in names for figure in BENCHMARKS[name]())


if __name__ == "__main__":
    sys.exit(main())
