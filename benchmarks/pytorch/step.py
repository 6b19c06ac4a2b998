"""The time of a whole training step, compared with DistributedDataParallel on Gloo.

`python -m benchmarks.pytorch.step ROW ...` runs single rows.
"""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any, NamedTuple

from benchmarks.figures import MIB, Figure, milliseconds, report
from benchmarks.groups import Group, coordinator, gloo_store, in_clear_text, take_turns
from benchmarks.network import Host, NoNamespacesError, shaped_hosts
from benchmarks.pytorch import text
from benchmarks.pytorch.team import (
    PEERS,
    WARM_UP_STEPS,
    Recipe,
    SleepingLayers,
    check_agreement,
    choose_buckets,
    examine,
    overlapped_steps,
    team,
)
from benchmarks.row_options import RowParser

Team = Callable[[str, str], AbstractContextManager[Group]]
"""Starts a row's workers, with a system and the place where they meet."""


class Row(NamedTuple):
    work: SleepingLayers | Recipe
    megabits: int
    """Each peer's link."""
    target: float | None
    """The least speed, as a multiple of DDP's."""
    buckets: tuple[float, ...]
    """The sizes in MiB of which DDP gets its fastest."""
    coordinator: int | None = None
    """Its link, if unlike a peer's."""
    clear_text: bool = False
    steps: int = 3
    """Timed in each round, after one that isn't."""
    rounds: int = 3

    def __str__(self) -> str:
        parts = [
            f"{PEERS} peers at {self.megabits} Mbit/s",
            self.coordinator and f"coordinator at {self.coordinator}",
            f"a GPT, batch {self.work.batch}"
            if isinstance(self.work, Recipe)
            else "sleeping layers",
            "clear text" if self.clear_text else "defaults",
        ]
        return ", ".join(str(part) for part in parts if part)


def _gpt(batch: int, target: float | None, rounds: int) -> Row:
    recipe = Recipe(width=256, layers=4, batch=batch, steps=100, lr=1e-3)
    return Row(recipe, 100, target, (1, 4, 25), coordinator=1000, steps=2, rounds=rounds)


# DDP never splits a tensor, so the first bucket size, of one layer, stands for all smaller ones.
TABLES = {
    "step": {
        "1g-clear": Row(SleepingLayers(1024), 1000, 1.03, (4, 8, 25), clear_text=True),
        "1g": Row(SleepingLayers(1024), 1000, 0.9, (4, 8, 25)),
        "100m": Row(SleepingLayers(324), 100, 1.05, (0.4, 0.8, 2.5)),
    },
    "gpt": {"gpt-8": _gpt(8, 1.25, rounds=6), "gpt-32": _gpt(32, None, rounds=2)},
}
ROWS = {name: row for table in TABLES.values() for name, row in table.items()}


def table(name: str) -> Iterator[Figure]:
    return _figures(TABLES[name].items())


def _figures(rows: Iterable[tuple[str, Row]], alone: bool = False) -> Iterator[Figure]:
    for name, row in rows:
        title = f"training step {name} ({row})"
        try:
            with shaped_hosts([row.coordinator or row.megabits, *[row.megabits] * PEERS]) as hosts:
                measured, ratio = measure(row, hosts, alone)
        except NoNamespacesError as error:
            measured, ratio = str(error), None
        figure = Figure(title, measured)
        if ratio and row.target:
            figure = figure.judged(f"at least {row.target:g}x", ratio >= row.target)
        yield figure


def measure(row: Row, hosts: Sequence[Host], alone: bool = False) -> tuple[str, float | None]:
    """What was measured, and the speed beside DDP. The first host is the coordinator's."""
    hub, *peers = in_clear_text(hosts) if row.clear_text else hosts
    with (
        _teams(row, peers) as start,
        coordinator(hub, f"--start-peers={PEERS}") as daemon,
        start("gradnet", daemon.url) as ours,
    ):
        ours.run(WARM_UP_STEPS)
        measured, ratio = (_alone(row, ours), None) if alone else _against_ddp(row, ours, start)
        nbytes = 4 * examine(ours).parameters
        (records,) = daemon.ask(f"/steps?limit={WARM_UP_STEPS + row.rounds * (row.steps + 1)}")
    overlap = overlapped_steps(records, PEERS, row.steps)
    return f"{measured}; {nbytes / MIB:.1f} MiB; {overlap}", ratio


@contextlib.contextmanager
def _teams(row: Row, hosts: Sequence[Host]) -> Iterator[Team]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "text.npz")
        if isinstance(row.work, Recipe):
            text.save(topics, path)  # The topics of `help()`: under 1 MB, but there at once.
        yield lambda system, rendezvous: team(system, row.work, path, rendezvous, hosts)


def _alone(row: Row, ours: Group) -> str:
    times = [ours.step_seconds(row.steps) for _ in range(row.rounds)]
    return f"{milliseconds(median(times))} ({', '.join(map(milliseconds, times))})"


def _against_ddp(row: Row, ours: Group, start: Team) -> tuple[str, float]:
    """Time the two by turns, and check that they have trained the same model."""
    with gloo_store() as store, start("ddp", store) as theirs:
        _, buckets = choose_buckets(theirs, row.buckets)
        theirs.run(WARM_UP_STEPS)
        turns = take_turns(ours, theirs, row.steps, row.rounds)
        apart = check_agreement(examine(ours), examine(theirs))
    measured = (
        f"{milliseconds(turns.first)}, DDP {milliseconds(turns.second)}: "
        f"{turns.ratio:.2f}x DDP's speed {turns.spread}; "
        f"{buckets}; models {apart:.0e} of their way apart"
    )
    return measured, turns.ratio


def main() -> int:
    command = RowParser("benchmarks.pytorch.step", ROWS, "the first three", "DDP")
    parser = command.parser
    parser.add_argument("--bucket", type=float, metavar="MIB", help="try no other size for DDP")
    words = command.parse()
    changes: dict[str, Any] = {}
    if words.rounds is not None:
        changes["rounds"] = words.rounds
    if words.bucket is not None:
        if not words.bucket > 0:
            parser.error("--bucket must be above 0")
        changes["buckets"] = (words.bucket,)
    rows = [(name, ROWS[name]._replace(**changes)) for name in words.rows or TABLES["step"]]
    return report(_figures(rows, words.alone))


if __name__ == "__main__":
    sys.exit(main())
