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

import numpy as np

from benchmarks.figures import MIB, Figure, milliseconds, report
from benchmarks.groups import Group, coordinator, gloo_store, in_clear_text, take_turns
from benchmarks.network import Host, NoNamespacesError, shaped_hosts
from benchmarks.pytorch import text
from benchmarks.pytorch.team import PEERS, Method, Recipe, SleepingLayers, examine, restart, team
from benchmarks.row_options import RowParser

WARM_UP_STEPS = 3
"""gradnet measures its links and learns the loop's pattern, and DDP rebuilds its buckets."""
TOLERANCE = 1e-3

Team = Callable[[Method, str], AbstractContextManager[Group]]
"""Starts a row's workers, with a method and the place where they meet."""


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
        start(Method("gradnet"), daemon.url) as ours,
    ):
        ours.run(WARM_UP_STEPS)
        measured, ratio = (_alone(row, ours), None) if alone else _against_ddp(row, ours, start)
        nbytes = 4 * examine(ours).parameters
        (records,) = daemon.ask(f"/steps?limit={WARM_UP_STEPS + row.rounds * (row.steps + 1)}")
    return f"{measured}; {nbytes / MIB:.1f} MiB; {_overlap(row, records)}", ratio


@contextlib.contextmanager
def _teams(row: Row, hosts: Sequence[Host]) -> Iterator[Team]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "text.npz")
        if isinstance(row.work, Recipe):
            text.save(topics, path)  # The topics of `help()`: under 1 MB, but there at once.
        yield lambda method, rendezvous: team(method, row.work, path, rendezvous, hosts)


def _alone(row: Row, ours: Group) -> str:
    times = [ours.step_seconds(row.steps) for _ in range(row.rounds)]
    return f"{milliseconds(median(times))} ({', '.join(map(milliseconds, times))})"


def _against_ddp(row: Row, ours: Group, start: Team) -> tuple[str, float]:
    """Time the two by turns, and check that they have trained the same model."""
    with gloo_store() as store, start(Method("ddp"), store) as theirs:
        trials = {size: _trial(theirs, size) for size in row.buckets if len(row.buckets) > 1}
        best = min(trials, key=trials.__getitem__, default=row.buckets[0])
        restart(theirs, best)
        theirs.run(WARM_UP_STEPS)
        turns = take_turns(ours, theirs, row.steps, row.rounds)
        own, reference = examine(ours), examine(theirs)
    apart = np.linalg.norm(np.subtract(own.moves, reference.moves)) / np.linalg.norm(own.moves)
    assert apart < TOLERANCE, f"the two models are {apart:.1e} of their way apart"
    assert abs(own.loss / reference.loss - 1) < TOLERANCE, "the two models' losses differ"
    tried = ", ".join(f"{size:g} MiB {milliseconds(seconds)}" for size, seconds in trials.items())
    measured = (
        f"{milliseconds(turns.first)}, DDP {milliseconds(turns.second)}: "
        f"{turns.ratio:.2f}x DDP's speed {turns.spread}; "
        f"buckets of {best:g} MiB{tried and f' (tried {tried})'}; "
        f"models {apart:.0e} of their way apart"
    )
    return measured, turns.ratio


def _trial(group: Group, bucket_mib: float) -> float:
    """The time of a step of DDP with these buckets."""
    restart(group, bucket_mib)
    group.run(1)  # DDP rebuilds its buckets as the second step begins, which isn't timed either.
    return group.step_seconds(2)


def _overlap(row: Row, records: Sequence[Any]) -> str:
    """How many of the timed steps overlapped. No step may have left a peer out."""
    assert all(record["contributors"] == PEERS for record in records), "a step left a peer out"
    timed = [record for at, record in enumerate(records[WARM_UP_STEPS:]) if at % (row.steps + 1)]
    return f"{sum(record['overlapped'] for record in timed)} of {len(timed)} timed steps overlapped"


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
