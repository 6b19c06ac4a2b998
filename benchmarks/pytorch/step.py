"""The time of a whole training step, beside DistributedDataParallel on Gloo."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.figures import MIB, Figure, milliseconds
from benchmarks.groups import coordinator
from benchmarks.network import Host, NoNamespacesError, shaped_hosts
from benchmarks.pytorch import text
from benchmarks.pytorch.team import PEER_RATE, PEERS, RATES, Method, Recipe, examine, team

STEPS = 2
"""Timed in each round, after one that isn't."""
TOLERANCE = 1e-3


def step() -> Iterator[Figure]:
    for batch, rounds, target in ((8, 6, 1.25), (32, 2, None)):
        title = f"training step, {PEER_RATE} Mbit/s peers, batch {batch}"
        recipe = Recipe(width=256, layers=4, batch=batch, steps=100, lr=1e-3)
        try:
            with shaped_hosts(RATES) as (hub, *hosts):
                measured, ratio = compare(recipe, hub, hosts, rounds)
        except NoNamespacesError as error:
            yield Figure(title, f"not run, as shaped links need network namespaces: {error}")
            return
        verdict = (f"at least {target:g}x", ratio >= target) if target else ("", None)
        yield Figure(title, measured, *verdict)


def compare(recipe: Recipe, hub: Host, hosts: Sequence[Host], rounds: int) -> tuple[str, float]:
    """Time the two by turns, and check that they have trained the same model."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "text.npz")
        text.save(text.language_reference(), path)
        with (
            coordinator(hub, f"--start-peers={PEERS}") as daemon,
            team(Method("gradnet"), recipe, path, daemon.url, hosts) as ours,
            team(Method("ddp"), recipe, path, f"file://{folder}/store", hosts) as theirs,
        ):
            times = []
            for number in range(rounds):
                order = -1 if number % 2 else 1  # Each goes first in turn.
                times.append(
                    [group.step_seconds(STEPS) for group in (ours, theirs)[::order]][::order]
                )
            own, reference = examine(ours), examine(theirs)
    apart = np.linalg.norm(np.subtract(own.moves, reference.moves)) / np.linalg.norm(own.moves)
    assert apart < TOLERANCE, f"the two models are {apart:.1e} of their way apart"
    assert abs(own.loss / reference.loss - 1) < TOLERANCE, "the two models' losses differ"
    first, second = (median(column) for column in zip(*times, strict=True))
    ratios = [b / a for a, b in times]
    measured = (
        f"{milliseconds(first)}, DDP {milliseconds(second)}: {second / first:.2f}x DDP's speed "
        f"({min(ratios):.2f} to {max(ratios):.2f} over {rounds} rounds); "
        f"{own.parameters * 4 / MIB:.1f} MiB gradient, models {apart:.0e} of their way apart"
    )
    return measured, second / first
