"""The real state machines keep their promises through random faults."""

import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from gradnet.protocol.coordinator.leases import CoordinatorLeases
from gradnet.protocol.messages import Message
from gradnet.protocol.ranges import without
from tests.simulation import deputy
from tests.simulation.seeds import run_seeds
from tests.simulation.world import World

SEEDS = range(2000)
PHASES = [
    *("joining", "leasing", "computing", "aggregating", "uploading", "downloading", "fetching"),
    *("redialling", "taking a snapshot", "donating", "downloading state", "surveying"),
]
SITUATIONS = [
    *("idle", "starting", "paused", "parked", "skipped", "retried", "dropped", "next job"),
    *("state loaded", "repaired", "rebuilt", "OutOfStepError", "refused: layout"),
    *("refused: transfer", "dismissed: retry", "dismissed: replaced"),
    *("checkpoint refused", "dismissed: start_over", "dismissed: job"),
    *(("journal", kind) for kind in ("whole", "short", "none")),
    *("probed", "measured", "sharded", "no share for the coordinator", "damaged"),
    *("collected", "held by the peers alone", "state fetched directly", "state relayed"),
    *(("reducer is hit", kind, phase) for kind in ("Peer", "Spare") for phase in deputy.PHASES),
]
RARE = [
    *(("peer dies", phase) for phase in PHASES),
    *(("coordinator dies", phase) for phase in PHASES),
    # The simulated peers bring no profiles, and are parked too rarely to count on.
    *(
        ("twice", k.__name__)
        for k in get_args(Message)
        if k.__name__ not in ("Profiles", "JoinPending")
    ),
]


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_promises_hold_under_faults_and_the_run_ends_once_they_stop():
    seen, failures = run_seeds(SEEDS)
    assert failures == {}, "replay one with: python -m tests.simulation --seed N"
    assert [situation for situation in SITUATIONS if not seen[situation]] == []
    # Some of these come up only a few times, and any change to the messages reshuffles the seeds.
    assert len([situation for situation in RARE if not seen[situation]]) <= 3


def test_promises_hold_in_the_first_worlds():
    assert run_seeds(SEEDS[:150])[1] == {}, "replay one with: python -m tests.simulation --seed N"


def test_leases_that_pass_the_quick_check_would_pass_the_full_one(monkeypatch):
    quick, checked = CoordinatorLeases._plainly_its_own, []

    def both(lender, name, leases):
        if passed := quick(lender, name, leases):
            checked.append(without(leases, lender._free(None, name)))
        return passed

    monkeypatch.setattr(CoordinatorLeases, "_plainly_its_own", both)
    for seed in SEEDS[:100]:
        World(seed).run()
    assert set(checked) == {()}


def test_a_seed_gives_the_same_run_in_every_process():
    command = [sys.executable, "-m", "tests.simulation", "--seed", "3"]
    root = Path(__file__).parents[2]
    first, second = (
        subprocess.check_output(command, cwd=root, env={"PYTHONHASHSEED": salt}, timeout=120)
        for salt in "12"
    )
    assert first == second
    assert first.count(b"\n") > len(World(3).run().clock.trace) > 0
