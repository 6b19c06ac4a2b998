"""Whose state is the group's: the first founder's at the start, and the majority's from then on."""

from collections.abc import Callable
from dataclasses import dataclass
from logging import INFO, WARNING

from gradnet.protocol.actions import Outbox
from gradnet.protocol.coordinator.members import MemberRecord, Membership, Validity
from gradnet.protocol.coordinator.step import Standing, Step
from gradnet.protocol.fields import Sketch
from gradnet.protocol.messages import Resync
from gradnet.tensors.sketch import first_difference

Origin = int | str | None
"""Names the state that a run starts from: its hash, or else the `channel_id` of its one holder."""


@dataclass(eq=False)
class Drift:
    _tolerance: float
    _members: Membership
    _resync: Callable[[MemberRecord, Resync, str | None], None]
    _out: Outbox
    origin: Origin = None
    origin_lost: bool = False
    """All founders with the first state were gone at the first commit, so another's counts."""

    def compare_founders(self, step: Step) -> list[MemberRecord]:
        """Have each founder whose state differs load the first founder's. Returns those."""
        if not (founders := self._members.having(Validity.UNVERIFIED)):
            return []
        hashes: dict[str, int | str] = {
            name: c.sketch.exact for name, c in step.contributions.items() if c.sketch
        }
        if not self._members.having(Validity.VALID):
            awaited = step.having(Standing.AWAITED)
            first = next((f for f in founders if f.name in hashes or f.name in awaited), None)
            # A founder that was waiting for a state when the run was founded anew hands in no
            # sketch. If only such are left, the peers that need a state must still have a donor.
            if not first and self._members.having(Validity.INVALID):
                first = next((f for f in founders if f.name in step.contributions), None)
                hashes = {first.name: first.channel_id} if first else {}
            if not first or first.name not in hashes:
                return []
            self.origin = hashes[first.name]
        different = []
        for member in (member for member in founders if member.name in step.contributions):
            if hashes.get(member.name) == self.origin:
                member.validate_state()
            else:
                text = f"{member.name} starts from another state, and takes the group's"
                self._out.log(INFO, text)
                self._resync(member, Resync(), None)
                different.append(member)
        return different

    def end_founding(self) -> None:
        """At the first commit, founders that were never compared become ordinary joiners."""
        founders = self._members.having(Validity.UNVERIFIED)
        # No contributor had a state, or those that had one are gone.
        if founders and not self._members.having(Validity.VALID):
            founders.pop(0).validate_state()
            self.origin, self.origin_lost = None, self.origin is not None
        for member in founders:
            self._resync(member, Resync(), None)
        for member in self._members.having(Validity.INVALID):
            if member.presence == "active":
                self._members.mark(member, "behind")

    def compare(self, step: Step) -> int:
        """Leave out and repair the contributors whose state differs from most. Returns how many.

        A step is compared again if a newcomer hands in while it is held. It is not for a repaired
        peer: the donor may have drifted since it handed in, and the repairs would never end.
        """
        if step.attempts or all(step.peers[name].compared for name in step.contributions):
            return 0
        step.mark_compared()
        sketches = {
            member.name: sketch
            for member in self._members.having(Validity.VALID)
            if member.name in step.contributions
            and (sketch := step.contributions[member.name].sketch)
        }
        if not sketches:
            return 0
        distinct = {sketch.exact: sketch for sketch in sketches.values()}.values()
        # Of equally small minorities `min` takes the first. So a tie goes to the oldest member,
        # unless its state has turned to NaN.
        soundest = sorted(distinct, key=lambda sketch: sketch.non_finite)
        minority = self._unlike(soundest[0], sketches)
        if minority:
            minority = min((self._unlike(one, sketches) for one in soundest), key=len)
        for name, entry in minority.items():
            member, reason = self._members.by_name[name], "its state differs from the group's"
            member.suspect_state(drifted=True)
            text = f"step {step.number} leaves out {name} for repair: {reason}"
            self._out.log(WARNING, text, "drifted", name)
            self._resync(member, Resync(True, entry), reason)
        return len(minority)

    def _unlike(self, reference: Sketch, sketches: dict[str, Sketch]) -> dict[str, int | None]:
        """The peers that differ from `reference`, with the first entry that does, if known."""
        unlike: dict[str, int | None] = {}
        for name, sketch in sketches.items():
            if sketch.rigid != reference.rigid or len(sketch.values) != len(reference.values):
                unlike[name] = None
            elif sketch.exact != reference.exact:
                entry = first_difference(reference.values, sketch.values, self._tolerance)
                if entry is not None:
                    unlike[name] = entry
        return unlike
