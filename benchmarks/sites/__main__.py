"""Sites: the time of a step beside DDP, separate peers and torchft, and the memory of a rank."""

import argparse
import sys
from collections.abc import Iterator

from benchmarks.figures import Figure, report
from benchmarks.network import NoNamespacesError
from benchmarks.sites import memory, step

ROWS = (*step.ROWS, "memory")


def figures(names: list[str]) -> Iterator[Figure]:
    try:
        for name in names:
            yield from (
                step.figures(name, step.ROWS[name]) if name in step.ROWS else memory.figures()
            )
    except NoNamespacesError as error:
        yield Figure("sites", str(error))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sites", description=__doc__)
    about_rows = f"of {', '.join(ROWS)}; by default all but memory"
    parser.add_argument("rows", nargs="*", metavar="ROW", help=about_rows)
    names = parser.parse_args().rows or list(step.ROWS)
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"no row {unknown[0]}; choose from {', '.join(ROWS)}")
    return report(figures(names))


if __name__ == "__main__":
    sys.exit(main())
