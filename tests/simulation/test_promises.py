"""The real state machines keep their promises through random faults.

`SIMULATION_SEEDS=17` repeats one seed, and `SIMULATION_SEEDS=0-9999` runs a range.
"""

import os
from collections import Counter

from tests.simulation.world import World

SEEDS = range(300)
PHASES = ["joining", "computing", "aggregating", "uploading", "downloading", "fetching"]
SITUATIONS = [
    *("idle", "starting", "paused", "skipped", "retried", "OutOfStepError"),
    *("refused: layout", "refused: transfer", "dismissed: dropped", "dismissed: replaced"),
    *((fault, phase) for fault in ("crash", "leave", "freeze") for phase in PHASES),
]


def test_promises_hold_under_faults_and_the_run_goes_on_afterwards():
    seeds = SEEDS
    if chosen := os.environ.get("SIMULATION_SEEDS"):
        first, _, last = chosen.partition("-")
        seeds = range(int(first), int(last or first) + 1)
    seen = Counter()
    for seed in seeds:
        seen += World(seed).run().checks.seen
    assert chosen or [situation for situation in SITUATIONS if not seen[situation]] == []


def test_a_seed_always_gives_the_same_run():
    first, second = (World(3).run() for _ in range(2))
    assert first.checks.results == second.checks.results
    assert first.clock.now == second.clock.now
