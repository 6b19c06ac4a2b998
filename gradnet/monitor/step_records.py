"""A run's counters, and the records of its recent steps."""

from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from gradnet.monitor.reports import StepRecord
from gradnet.monitor.series import Series
from gradnet.protocol.coordinator.step import Step
from gradnet.protocol.fields import Totals
from gradnet.protocol.messages import Commit
from gradnet.tensors.folding import Shelf
from gradnet.tensors.layout import Array, Layout, name_of


class Entry(NamedTuple):
    record: StepRecord
    layout: Layout
    layer_norms: Array  # Named only when someone asks: a model may have thousands of tensors.


class Meter(Protocol):
    """Is told of what a ledger takes in."""

    def counted(self, key: str, amount: float) -> None: ...

    def committed(self, record: StepRecord) -> None: ...


class StepRecords:
    def __init__(self, kept: int) -> None:
        self.names: set[str] = set()
        self._counts: dict[str, Any] = Totals()._asdict()
        self.series = Series()
        self.meter: Meter | None = None
        self._kept = kept
        self._entries: dict[int, Entry] = {}
        self._shelf = Shelf()

    @property
    def totals(self) -> Totals:
        return Totals(**self._counts)

    @property
    def last(self) -> StepRecord | None:
        return next(reversed(self._entries.values())).record if self._entries else None

    @property
    def pace(self) -> float:
        """The seconds between the last two commits."""
        last = self.last
        return (last.duration or last.seconds) if last else 0.0

    def since_commit(self, now: float) -> float | None:
        last = self.last
        return max(0.0, now - last.committed_at) if last else None

    def recent(self, steps: int) -> list[StepRecord]:
        """Oldest first, and without their layer norms."""
        return [entry.record for entry in islice(reversed(self._entries.values()), steps)][::-1]

    def count(self, **amounts: float) -> None:
        """Add to fields of `totals`."""
        for key, amount in amounts.items():
            self._counts[key] += amount
            if self.meter:
                self.meter.counted(key, amount)

    def keep(self, entry: Entry) -> None:
        self._entries[entry.record.step] = entry._replace(layout=self._shelf.fold(entry.layout))
        self._entries.pop(entry.record.step - self._kept, None)
        self.series.add(entry.record)

    def enter(self, step: Step, commit: Commit, now: float) -> Entry:
        """Take in a step that has just committed."""
        failed = step.failed
        record = _record(
            step,
            now,
            status="failed" if failed else "completed",
            committed=True,
            skipped=commit.skipped,
            contributors=len(commit.contributors),
            gradient_bytes=0 if commit.skipped else commit.layout.nbytes,
            wire_bytes=commit.nbytes,
            weight=commit.weight,
            grad_norm=commit.grad_norm,
            scalars=commit.scalars,
            digest=commit.digest,
        )
        norms = step.attempt.reduced.layer_norms if step.attempt and step.attempt.reduced else ()
        values = np.array([norm.value * step.headroom for norm in norms])
        entry = Entry(record, commit.layout, values)
        self.keep(entry)
        self.count(committed=1, failed=failed, skipped=commit.skipped, weight=commit.weight)
        self.count(retries=max(step.attempts - 1, 0))
        self.names.update(step.parts)
        if self.meter:
            self.meter.committed(record)
        return entry

    def record(self, number: int) -> StepRecord | None:
        """The record of a committed step, with its layer norms, if it is still kept."""
        if number not in self._entries:
            return None
        record, layout, values = self._entries[number]
        pairs = zip(layout.specs, values.tolist(), strict=False)  # A skipped step has no norms.
        norms = {
            name_of(spec.path): value
            for spec, value in pairs
            if spec.dtype and not spec.non_gradient
        }
        return record.model_copy(update={"layer_norms": norms})


def open_record(step: Step, now: float) -> StepRecord:
    """The record of a step so far."""
    return _record(step, now, status="failed" if step.failed else "pending")


def _record(step: Step, now: float, **outcome: Any) -> StepRecord:
    sending_since = step.attempt.began_at if step.attempt else now
    return StepRecord(
        step=step.number,
        attempts=step.attempts,
        peers=dict(sorted(step.parts.items())),
        opened_at=step.opened_at,
        compute_seconds=step.compute_seconds,
        seconds=now - step.opened_at,
        waiting_seconds=sending_since - step.opened_at,
        network_seconds=now - sending_since,
        **outcome,
    )
