"""A run's counters, and the records of its recent steps."""

from collections import deque
from typing import NamedTuple

import numpy as np

from gradnet.protocol.messages import Commit
from gradnet.protocol.step import Step
from gradnet.reports import PeerRecord, StepRecord
from gradnet.tensors.layout import Array, Layout, name_of


class _Entry(NamedTuple):
    record: StepRecord
    layout: Layout
    layer_norms: Array  # Named only when someone asks: a model may have thousands of tensors.


class Ledger:
    def __init__(self, kept: int) -> None:
        self.committed = 0
        self.failed = 0
        self.skipped = 0
        self.retries = 0
        self.bytes_received = 0
        self.weight = 0.0
        self.names: set[str] = set()
        self._entries: deque[_Entry] = deque(maxlen=kept)

    @property
    def last(self) -> StepRecord | None:
        return self._entries[-1].record if self._entries else None

    def enter(self, step: Step, commit: Commit, now: float) -> None:
        """Take in a step that has just committed."""
        record = open_record(step, now)
        record.status = "failed" if step.failed else "completed"
        record.committed, record.skipped, record.digest = True, commit.skipped, commit.digest
        record.weight, record.grad_norm = commit.weight, commit.grad_norm
        record.scalars = commit.scalars
        norms = step.attempt.reduced.layer_norms if step.attempt and step.attempt.reduced else ()
        values = np.array([norm.value * step.headroom for norm in norms])
        self._entries.append(_Entry(record, commit.layout, values))
        self.committed += 1
        self.weight += commit.weight
        self.failed += step.failed
        self.skipped += commit.skipped
        self.retries += max(step.attempts - 1, 0)
        self.names.update(step.parts)

    def record(self, number: int) -> StepRecord | None:
        """The record of a committed step, if it is still kept."""
        position = number - self._entries[0].record.step if self._entries else -1
        if not 0 <= position < len(self._entries):
            return None
        record, layout, values = self._entries[position]
        pairs = zip(layout.specs, values.tolist(), strict=False)  # A skipped step has no norms.
        norms = {name_of(spec.path): value for spec, value in pairs if spec.dtype}
        return record.model_copy(update={"layer_norms": norms})


def open_record(step: Step, now: float) -> StepRecord:
    """The record of a step so far."""
    return StepRecord(
        step=step.number,
        status="failed" if step.failed else "pending",
        attempts=step.attempts,
        peers={
            name: PeerRecord.model_validate(part, from_attributes=True)
            for name, part in sorted(step.parts.items())
        },
        opened_at=step.opened_at,
        seconds=now - step.opened_at,
        waiting_seconds=(step.attempt.began_at if step.attempt else now) - step.opened_at,
    )
