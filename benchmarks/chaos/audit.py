"""What the peers' reports show. Nothing here is taken from the coordinator's own books."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, median

import numpy as np

from benchmarks.chaos.cluster import Injury
from benchmarks.chaos.trainee import SAMPLES, Report
from benchmarks.figures import Figure, milliseconds


def audit(work: str, reports: Sequence[Report], injuries: Sequence[Injury]) -> Iterator[Figure]:
    history = _history(reports)
    useful = [report for report in history if report.samples]
    losses = [report.loss for report in useful if report.loss is not None]
    opened = max(report.step for report in reports)
    ordinary = median(report.ended - report.began for report in reports if report.offered)
    yield Figure(
        f"{work}, steps that committed an update",
        f"{len(useful)} of {opened} opened ({len(useful) / opened:.1%}), "
        f"ordinary step {milliseconds(ordinary)}, "
        f"loss {fmean(losses[:10]):.2f} at first and {fmean(losses[-10:]):.2f} at last",
    )
    # Founders that start from other weights get the state of step 0, before any fault.
    offers = [report for report in reports if report.offered and report.step]
    lost = [report for report in offers if not report.included]
    discarded = sum(_survived(report, injuries) for report in lost)
    survivors = sum(_survived(report, injuries) for report in offers)
    measured = f"{discarded} of {survivors}; of struck peers, {len(lost) - discarded}"
    for report in (report for report in lost if _survived(report, injuries)):
        measured += f"; {report.name}'s at step {report.step}"
    yield Figure(f"{work}, survivors' contributions discarded", measured, "0", not discarded)
    forks = _forks(reports)
    measured = f"{forks} in {len(reports)} results, {sum(r.resynced for r in reports)} with state"
    yield Figure(f"{work}, forks", measured, "0", not forks)
    counts = _counts(history)
    twice, never = int((counts > 1).sum()), int((counts == 0).sum())
    measured = f"{twice} twice and {never} never, in {len(counts)} epochs of {SAMPLES}"
    yield Figure(f"{work}, samples miscounted", measured, "0", not twice + never)


def _history(reports: Sequence[Report]) -> list[Report]:
    """One report of each step's result, in order."""
    by_step = {report.step: report for report in reports if not report.resynced}
    return [by_step[step] for step in sorted(by_step)]


def _survived(report: Report, injuries: Sequence[Injury]) -> bool:
    return not any(
        injury.struck < report.ended <= injury.back
        for injury in injuries
        if injury.name == report.name
    )


def _forks(reports: Sequence[Report]) -> int:
    """The steps after which two peers differed, even if one was repaired or killed later."""
    views: defaultdict[int, set[object]] = defaultdict(set)
    for report in reports:
        views[report.step].add((report.digest, report.model, report.epoch))
    return sum(len(seen) > 1 for seen in views.values())


def _counts(history: Sequence[Report]) -> np.typing.NDArray[np.int64]:
    """For each epoch and sample, how often it was in a result."""
    counts = np.zeros((history[-1].epoch, SAMPLES), np.int64)
    epoch = 0
    for report in history:
        np.add.at(counts[epoch], report.samples, 1)
        epoch = report.epoch
    return counts
