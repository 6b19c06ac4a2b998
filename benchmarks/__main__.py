"""`python -m benchmarks [NAME ...]`: run the benchmarks, and print each figure by its target."""

import argparse
import signal
import sys
from collections.abc import Callable, Iterator

from benchmarks import exchange, load, recovery, trainer
from benchmarks.figures import Figure, machine

BENCHMARKS: dict[str, Callable[[], Iterator[Figure]]] = {
    "shaped": exchange.shaped,
    "loopback": exchange.loopback,
    "memory": load.memory,
    "health": load.health,
    "recovery": recovery.recovery,
    "trainer": trainer.trainer,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"no benchmark {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that everything is cleaned up.
    print(machine())
    missed = False
    for name in names:
        for figure in BENCHMARKS[name]():
            print(figure, flush=True)
            missed |= figure.met is False
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
