"""Notices peers that hand in equal gradients, as they do if all have one seed and the same data."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from logging import WARNING

from gradnet.errors.wording import first_few
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Outbox
from gradnet.protocol.coordinator.members import Membership

_IN_A_ROW = 3


@dataclass(eq=False)
class EqualGradients:
    _members: Membership
    _out: Outbox
    _in_a_row: Counter[str] = field(default_factory=Counter)
    _told: set[str] = field(default_factory=set)

    def committed(self, contributions: dict[str, m.Contribute]) -> None:
        """Only some steps have fingerprints, and the others don't count."""
        groups: defaultdict[int, list[str]] = defaultdict(list)
        for name, contribution in contributions.items():
            if contribution.fingerprint is not None and name in self._members.by_name:
                groups[contribution.fingerprint].append(name)
        for names in groups.values():
            for name in names:
                self._in_a_row[name] = self._in_a_row[name] + 1 if len(names) > 1 else 0
            if new := {name for name in names if self._in_a_row[name] >= _IN_A_ROW} - self._told:
                self._warn(names, new)

    def remove(self, name: str) -> None:
        del self._in_a_row[name]
        self._told.discard(name)

    def _warn(self, names: list[str], new: set[str]) -> None:
        text = (
            f"{first_few(names)} hand in equal gradients, so they seem to train on the same "
            "batches: seed each peer differently, e.g. torch.manual_seed(optimizer.seed), or share "
            "the data with LeaseSampler or leases"
        )
        self._told |= new
        self._out.log(WARNING, text)
        for name in sorted(new):
            self._out.send(self._members.by_name[name].channel_id, m.Notice(text, warning=True))
