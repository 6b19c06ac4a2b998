"""Which member is the leader: the one peer that logs and saves for the group.

A successor is chosen only when a step commits. So peers that end at one step agree on the leader,
in whichever order they leave.
"""

import math
from logging import INFO

from gradnet.protocol import messages as m
from gradnet.protocol.actions import Outbox
from gradnet.protocol.coordinator.members import MemberRecord, Membership
from gradnet.protocol.coordinator.phases import by_seniority
from gradnet.protocol.coordinator.step import Step

_PROVISIONAL = -1


class Leadership:
    def __init__(self, patience: float, members: Membership, out: Outbox) -> None:
        """Steps may go on without the leader for `patience` seconds, as when it is away."""
        self._patience = patience
        self._members = members
        self._out = out
        self._name = self._instance = ""  # Of the leader, or of the last one.
        self._vacant = True
        # A peer that says it was the leader takes the place if it holds a later step than this.
        self._claimed_at: float = _PROVISIONAL
        self._absent_since: float | None = None

    def inherit(self, old: "Leadership") -> None:
        """This run replaces another, whose members will dial again."""
        self._name, self._instance, self._vacant = old._name, old._instance, old._vacant

    def admit(self, hello: m.Hello, may_begin: bool) -> bool:
        """Whether a peer that is about to join is the leader.

        With `may_begin` it takes a vacant place, as no member is at the end of its training.
        """
        if hello.leader and hello.claimed.step > self._claimed_at:
            self._claimed_at = hello.claimed.step
        elif not (self._instance and self._instance in (hello.instance, hello.succeeds)):
            if not (self._vacant and may_begin):
                return False
            self._claimed_at = _PROVISIONAL
        self._appoint(hello.name, hello.instance)
        return True

    def remove(self, member: MemberRecord) -> None:
        self._vacant |= member is self._leader

    def review(self, step: Step, now: float) -> None:
        """Call it before the members hear that `step` has committed."""
        self._claimed_at = math.inf
        if (leader := self._leader) and self._may_stay(leader, step, now):
            return
        last = self._members.last_named(self._name)
        if not step.attempt and last and last.presence == "left":
            return  # The leader has finished. Another peer may end with one more, skipped, step.
        # A peer that has handed in holds the group's state, and is waiting for this very commit.
        for name in by_seniority(self._members, step.contributions)[:1]:
            successor = self._members.by_name[name]
            if successor is not leader:
                self._appoint(name, successor.instance)
                self._out.send(successor.channel_id, m.Leader(True))
                self._out.log(INFO, f"{name} is the leader from step {step.number} on")

    @property
    def _leader(self) -> MemberRecord | None:
        member = self._members.by_name.get(self._name)
        return member if member and member.instance == self._instance and not self._vacant else None

    def _may_stay(self, leader: MemberRecord, step: Step, now: float) -> bool:
        if leader.presence == "active":
            self._absent_since = None
            return True
        if leader.presence == "behind" and (leader.hung or leader.left_out_of == step.number):
            return False
        if self._absent_since is None:
            self._absent_since = now
        return now - self._absent_since < self._patience

    def _appoint(self, name: str, instance: str) -> None:
        if earlier := self._leader:
            self._out.send(earlier.channel_id, m.Leader(False))
        self._name, self._instance, self._vacant, self._absent_since = name, instance, False, None
