"""The time of a whole training step, compared with DistributedDataParallel on Gloo."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.figures import MIB, Figure, milliseconds
from benchmarks.groups import Turns, coordinator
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
            yield Figure(title, str(error))
            return
        figure = Figure(title, measured)
        yield figure.judged(f"at least {target:g}x", ratio >= target) if target else figure


def compare(recipe: Recipe, hub: Host, hosts: Sequence[Host], rounds: int) -> tuple[str, float]:
    """Time the two by turns, and check that they have trained the same model."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "text.npz")
        text.save(topics, path)  # The topics of `help()`: under 1 MB, but there at once.
        with (
            coordinator(hub, f"--start-peers={PEERS}") as daemon,
            team(Method("gradnet"), recipe, path, daemon.url, hosts) as ours,
            team(Method("ddp"), recipe, path, f"file://{folder}/store", hosts) as theirs,
        ):
            times = []
            for number in range(rounds):
                order = -1 if number % 2 else 1  # Each goes first in turn.
                took = [group.step_seconds(STEPS) for group in (ours, theirs)[::order]][::order]
                times.append((took[0], took[1]))
            own, reference = examine(ours), examine(theirs)
    apart = np.linalg.norm(np.subtract(own.moves, reference.moves)) / np.linalg.norm(own.moves)
    assert apart < TOLERANCE, f"the two models are {apart:.1e} of their way apart"
    assert abs(own.loss / reference.loss - 1) < TOLERANCE, "the two models' losses differ"
    turns = Turns.of(times)
    first, second = turns.first, turns.second
    measured = (
        f"{milliseconds(first)}, DDP {milliseconds(second)}: {second / first:.2f}x DDP's speed "
        f"{turns.spread}; {own.parameters * 4 / MIB:.1f} MiB gradient, "
        f"models {apart:.0e} of their way apart"
    )
    return measured, second / first
