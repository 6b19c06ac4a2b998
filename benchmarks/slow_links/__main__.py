"""Slow links: the time to DDP's loss, the bytes, and the share of the time that peers compute."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from benchmarks.figures import Figure, report
from benchmarks.network import NoNamespacesError
from benchmarks.pytorch import text
from benchmarks.slow_links.busy import busy
from benchmarks.slow_links.plot import plot
from benchmarks.slow_links.race import CANDIDATES, race, thrift
from benchmarks.slow_links.runs import Runs

PARTS = ("busy", "race", "bytes")


def figures(runs: Runs, parts: list[str]) -> Iterator[Figure]:
    names = [name for name in CANDIDATES if "torchft" not in name or find_spec("torchft")]
    if "race" in parts and len(names) < len(CANDIDATES):
        yield Figure("torchft's DiLoCo", "not run, as torchft is not installed")
    benchmarks = {"busy": busy(runs), "race": race(runs, names), "bytes": thrift(runs)}
    try:
        for part in parts:
            yield from benchmarks[part]
    except NoNamespacesError as error:
        yield Figure("slow links", str(error))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.slow_links", description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="by default, all")
    parser.add_argument("--keep", type=Path, help="a JSON file of finished runs of this same code")
    parser.add_argument("--plot", type=Path, help="an image to draw the race in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text.save(text.docstrings(), path := Path(folder, "text.npz"))
        runs = Runs(path, arguments.keep or Path(folder, "runs.json"))
        status = report(figures(runs, arguments.part or list(PARTS)))
        if arguments.plot:
            plot(runs).savefig(arguments.plot, dpi=100)
    return status


if __name__ == "__main__":
    sys.exit(main())
