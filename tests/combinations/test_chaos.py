"""The chaos benchmark: what its runs cover, and that its audit finds what it looks for."""

import sys
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest

from benchmarks.chaos import faults
from benchmarks.chaos.audit import audit
from benchmarks.chaos.cluster import Injury
from benchmarks.chaos.runs import CODECS, RUNS, TRAINERS, Setup, setup_of
from benchmarks.chaos.trainee import BATCH, SAMPLES, Report, own_rows, pack
from tests.support.processes import Process

CHOICES = {"trainer": TRAINERS, "codec": CODECS} | dict.fromkeys(
    ("sharded", "leases", "target", "tls"), (False, True)
)
STEPS = 20


def test_the_runs_have_every_pair_of_features():
    for one, other in combinations(CHOICES, 2):
        covered = {(getattr(setup, one), getattr(setup, other)) for setup in RUNS.values()}
        assert covered == set(product(CHOICES[one], CHOICES[other])), (one, other)
    assert RUNS["everything"] == Setup("diloco", "int8", True, True, True, True)


@pytest.mark.parametrize("seed", range(5))
def test_every_run_loses_its_coordinator_with_and_without_the_journal(seed):
    plans = [faults.draw(setup, faults.FAULTS, seed, 0.5) for setup in RUNS.values()]
    assert all({faults.RESTART, faults.WIPE} <= {fault.kind for fault in plan} for plan in plans)
    assert sum(map(len, plans)) >= 500


def test_other_runs_are_composed_of_features():
    assert setup_of("tls+topk") == Setup("numpy", "topk", tls=True)
    with pytest.raises(ValueError, match="'tsl' is neither"):
        setup_of("torch+tsl")
    with pytest.raises(ValueError, match="both bf16 and int8"):
        setup_of("int8+bf16")


def counts(*rows):
    return pack(np.bincount(np.concatenate(rows).astype(int), minlength=SAMPLES))


ROWS = {name: own_rows(name) for name in "abcd"}
ALL = counts(*ROWS.values())


def findings(leases, injuries=(), everyones=None, unreported=None, **of_a):
    """Of four peers whose every step is an epoch. The changes are to their reports of step 15."""
    reports = []
    for step, name in product(range(1, STEPS + 1), ROWS):
        work = (name, step - 1, step, counts(ROWS[name]), True, False)
        report = Report(*work, step, step, "digest", "model", ALL, 1 / step, [*ROWS])
        if step == 15:
            report = report._replace(**everyones or {})._replace(**of_a if name == "a" else {})
        reports += [] if (name, step) == unreported else [report]
    return audit(Setup(leases=leases), reports, injuries)


@pytest.mark.parametrize("leases", [False, True])
def test_the_audit_finds_each_broken_promise(leases):
    assert findings(leases).sound
    assert findings(leases, model="other").forks == findings(leases, digest="other").forks == 1
    assert findings(leases, everyones={"summed": counts(*ROWS.values(), [4])}).twice == 1
    partly = findings(leases, everyones={"summed": counts(np.arange(1, SAMPLES))})
    assert (partly.never, [report.name for report in partly.discarded]) == (1, ["a"])
    assert not findings(leases, everyones={"loss": 100.0}).sound


def test_the_audit_counts_the_samples_of_a_peer_that_never_saw_the_result():
    others = [ROWS[name] for name in "bcd"]

    def with_rows(rows, contributors):
        result = {"summed": counts(*others, ROWS["a"][:rows]), "contributors": [*contributors]}
        return findings(False, everyones=result, unreported=("a", 15))

    assert with_rows(BATCH, "abcd").sound
    assert with_rows(0, "bcd").sound
    assert with_rows(3, "bcd").twice == 3
    assert with_rows(BATCH - 1, "abcd").never == 1


def test_only_a_struck_peer_may_lose_its_work():
    assert len(findings(True, included=False).discarded) == 1
    assert findings(True, [Injury("a", 14.5, 14.6, 16)], included=False).sound
    assert not findings(True, [Injury("b", 14.5, 14.6, 16)], included=False).sound


@pytest.mark.slow
def test_everything_at_once_outlives_its_coordinator_and_a_peer(stopped_later):
    """By a seed whose faults are noticed at once, so that a long heartbeat costs no time."""
    wanted = {faults.KILL, faults.RESTART, faults.WIPE}
    plans = (faults.draw(RUNS["everything"], 3, seed, 1) for seed in range(10**4))
    seed = next(n for n, plan in enumerate(plans) if {fault.kind for fault in plan} == wanted)
    flags = ["--runs=everything", "--faults=3", f"--seed={seed}", "--heartbeat-timeout=10"]
    words = [sys.executable, "-m", "benchmarks.chaos", *flags]
    process = stopped_later(Process(words, cwd=Path(__file__).parents[2]))
    assert process.wait() == 0, process.output
    assert "chaos, everything: 3 faults" in process.stdout
