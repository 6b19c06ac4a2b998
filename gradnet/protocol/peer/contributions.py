"""A peer's contributions: the one that is under way, and what became of the earlier ones."""

from collections.abc import Callable
from dataclasses import replace
from logging import WARNING
from typing import Any

from gradnet.protocol.actions import Log
from gradnet.protocol.history import Delivery
from gradnet.protocol.messages import Commit, Contribute, Plan

_WARN_AT = (3, 30, 300, 3000)


class Outstanding:
    """A contribution, from its intent or its handing in until it is committed or refused."""

    def __init__(self, contribution: Contribute, run_id: str) -> None:
        self.contribution = contribution
        self.runs: tuple[str, ...] = (run_id,)
        """The runs that it was sent to. In any other run's commit, our name is another peer's."""
        self.has_plan = False
        self._attempt = 0  # The last one on this control channel.
        self._provisional: tuple[int, Any] | None = None  # That attempt's checksum and result.
        self._earlier: dict[int, Any] = {}  # Provisional results of earlier channels, by checksum.

    def confirm(self, contribution: Contribute) -> None:
        """It was only intended so far. Any plan that it follows stands."""
        self.contribution = contribution

    def renew(self, run_id: str, previous: str) -> Contribute:
        """Start over on a new control channel. Returns the message to send there."""
        self.runs = tuple(dict.fromkeys((*self.runs, run_id)))
        if self._provisional:  # An earlier coordinator may have committed it, unknown to this one.
            self._earlier.setdefault(*self._provisional)
        self._attempt, self._provisional = 0, None
        self.contribution = replace(self.contribution, previous=previous)
        return self.contribution

    def is_new(self, plan: Plan) -> bool:
        """A repeated plan must be ignored: following it would discard the provisional result."""
        meant = (plan.step, plan.number) == (self.contribution.step, self.contribution.number)
        return meant and plan.attempt > self._attempt

    def follow(self, plan: Plan) -> None:
        self._attempt, self._provisional, self.has_plan = plan.attempt, None, True

    def downloaded(self, checksum: int, payload: Any) -> None:
        self._provisional = checksum, payload

    def delivery(self, commit: Commit) -> Delivery | None:
        """The provisional result that has the commit's checksum, if there is one."""
        if self._provisional and self._provisional[0] == commit.checksum:
            return Delivery(commit, self._provisional[1])
        if commit.checksum in self._earlier:
            return Delivery(commit, self._earlier[commit.checksum])
        return None


class Participation:
    """Counts the steps that included this peer, and warns if its gradients keep coming too late."""

    def __init__(self, name: str, instance: str, log: Callable[[Log], None]) -> None:
        self.included = self.missed = 0
        self._name = name
        self._instance = instance
        self._log = log
        self._contributed_step = self._excused_step = 0
        self._contributed_phase = ""
        self._late_in_a_row = 0

    def contributed(self, contribution: Contribute) -> None:
        self._contributed_step, self._contributed_phase = contribution.step, contribution.phase

    def forget_contribution(self) -> None:
        """The last contribution can be in no commit."""
        self._contributed_step = 0

    def excuse(self, step: int) -> None:
        """If `step` leaves the contribution out, lateness is not the reason."""
        self._excused_step = step

    def too_late(self, step: int) -> None:
        """The caller has a gradient for `step`, which has committed already."""
        if step != self._contributed_step:
            self._count_late()

    def count_result(self, commit: Commit) -> bool:
        """Count a result, and return whether the peer's contribution is in it."""
        contributed = self._contributed_step == commit.step
        if contributed and commit.includes(self._name, self._instance):
            self.included += 1
            self._late_in_a_row = 0
            return True
        self.missed += 1
        in_phase = commit.phase == self._contributed_phase
        if contributed and in_phase and self._excused_step != commit.step:
            self._count_late()
        return False

    def _count_late(self) -> None:
        self._late_in_a_row += 1
        if self._late_in_a_row in _WARN_AT:
            text = (
                f"{self._name} was left out {self._late_in_a_row} times in a row. After each "
                "aggregate, apply the results of missed() before computing the next gradient. If "
                "this peer is just slow, raise the coordinator's timeout or set target_weight"
            )
            self._log(Log(WARNING, text))
