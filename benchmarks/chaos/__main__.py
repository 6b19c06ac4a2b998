"""Run the chaos benchmark with fewer faults or another seed, and keep its processes' logs."""

import argparse
import sys
from pathlib import Path

from benchmarks.chaos.faults import FAULTS, RUNS, chaos
from benchmarks.figures import report


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=FAULTS, help="in each run")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, metavar="DIR", help="where to keep the logs")
    arguments = parser.parse_args()
    return report(chaos(arguments.faults, arguments.seed, arguments.logs, arguments.runs))


if __name__ == "__main__":
    sys.exit(main())
