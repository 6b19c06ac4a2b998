"""Whose state is the group's: the first founder's at the start, and the majority's from then on."""

from logging import INFO, WARNING

from gradnet.protocol.coordinator.members import MemberRecord, Roster
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.step import Step
from gradnet.protocol.coordinator.steps import Steps
from gradnet.protocol.fields import Sketch
from gradnet.protocol.messages import Resync
from gradnet.settings.models import CoordinatorConfig
from gradnet.tensors.sketch import first_difference


class Drift:
    def __init__(self, config: CoordinatorConfig, roster: Roster, steps: Steps, out: Outbox):
        self.origin: int | str | None = None
        """The hash of the state that the run starts from, or else the link of its one holder."""
        self._tolerance = config.drift_tolerance
        self._roster = roster
        self._steps = steps
        self._out = out

    def compare_founders(self) -> None:
        """Until the first commit, have each founder whose state differs take the first's."""
        step, founders = self._steps.open, self._roster.having("unverified")
        if not (step and founders and self._steps.started):
            return
        hashes: dict[str, int | str] = {
            name: c.sketch.exact for name, c in step.contributions.items() if c.sketch
        }
        if not self._roster.having("good"):
            first = next((s for s in founders if s.name in hashes or s.name in step.pending), None)
            # A founder that was waiting for a state when the run was founded anew hands in no
            # sketch. If only such are left, the peers that need a state must still have a donor.
            if not first and self._roster.having("wanting"):
                first = next((s for s in founders if s.name in step.contributions), None)
                hashes = {first.name: first.channel_id} if first else {}
            if not first or first.name not in hashes:
                return
            self.origin = hashes[first.name]
        for member in (member for member in founders if member.name in step.contributions):
            if hashes.get(member.name) == self.origin:
                member.sync = "good"
            else:
                self._out.log(
                    INFO, f"{member.name} starts from another state, and takes the group's"
                )
                self.resync(member, Resync(), None)
                self._steps.expect(member)

    def end_founding(self) -> None:
        """At the first commit: founders that were never compared become ordinary joiners."""
        founders = self._roster.having("unverified")
        if founders and not self._roster.having("good"):  # The step was made without any state.
            founders.pop(0).sync, self.origin = "good", None
        for member in founders:
            self.resync(member, Resync(), None)
        for member in self._roster.having("wanting"):
            if member.state == "active":
                self._roster.mark(member, "behind")

    def compare(self, step: Step) -> None:
        """Leave out and repair the contributors whose state differs from most.

        A newcomer, as during a survey, is cause to compare again. A repaired peer is not: its
        donor may have drifted since handing in, and it would be repaired for ever.
        """
        if step.attempts or step.compared.issuperset(step.contributions):
            return
        step.compared.update(step.contributions)
        sketches = {
            member.name: sketch
            for member in self._roster.having("good")
            if member.name in step.contributions
            and (sketch := step.contributions[member.name].sketch)
        }
        if not sketches:
            return
        distinct = {sketch.exact: sketch for sketch in sketches.values()}.values()
        # Of equally small minorities `min` takes the first. So a tie goes to the oldest member,
        # unless its state has turned to NaN.
        soundest = sorted(distinct, key=lambda sketch: sketch.non_finite)
        minority = min((self._unlike(one, sketches) for one in soundest), key=len)
        for name, entry in minority.items():
            member, reason = self._roster.members[name], "its state differs from the group's"
            member.repairs, member.suspect = member.repairs + 1, True
            self._steps.records.count(repairs=1)
            text = f"step {step.number} leaves out {name} for repair: {reason}"
            self._out.log(WARNING, text, "drifted", name)
            self.resync(member, Resync(True, entry), reason)

    def resync(self, member: MemberRecord, order: Resync, failure: str | None) -> None:
        member.sync = "wanting"
        if member.state == "active":
            self._roster.mark(member, "behind")
        self._steps.remove(member.name, failure)
        self._out.send(member.channel_id, order)

    def _unlike(self, reference: Sketch, sketches: dict[str, Sketch]) -> dict[str, int | None]:
        unlike: dict[str, int | None] = {}
        for name, sketch in sketches.items():
            if sketch.rigid != reference.rigid or len(sketch.values) != len(reference.values):
                unlike[name] = None
            elif sketch.exact != reference.exact:
                entry = first_difference(reference.values, sketch.values, self._tolerance)
                if entry is not None:
                    unlike[name] = entry
        return unlike
