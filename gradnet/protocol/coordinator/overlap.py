"""Begins an attempt while peers are still in their backward passes.

Each of them has sent an `Intent`: its guess at what it will hand in. The *early attempt* is no part
of the step, and its reports are only kept. If the step then closes with the contributions that were
guessed, it adopts the attempt and the reports. Otherwise the attempt is dropped. So a wrong guess
costs only time, and no clock runs against an upload that waits for its backward pass.
"""

from dataclasses import dataclass, field
from typing import Any

from gradnet.protocol import messages as m
from gradnet.protocol.coordinator.attempt import Attempt
from gradnet.protocol.coordinator.attempts import Attempts, Report
from gradnet.protocol.coordinator.members import Membership
from gradnet.protocol.coordinator.outcome import Layouts, rule_for, union
from gradnet.protocol.coordinator.step import Standing, Step
from gradnet.protocol.fields import COORDINATOR
from gradnet.protocol.planning.routes import NodeRecord
from gradnet.settings.models import CoordinatorConfig
from gradnet.tensors.layout import Layout
from gradnet.tensors.rules import Rule

MAX_EARLY_ATTEMPTS = 3
"""In one step. Else, if all guesses are wrong, each peer that hands in restarts all uploads."""


@dataclass(eq=False)
class Overlap:
    """The intents for the next step, and its early attempt."""

    _config: CoordinatorConfig
    _members: Membership
    _layouts: Layouts
    _attempts: Attempts
    _intents: dict[str, m.Intent] = field(default_factory=dict)
    _attempt: Attempt | None = None
    _reports: dict[object, tuple[NodeRecord, Report, Any]] = field(default_factory=dict)
    _made: int = 0
    _untried: bool = False
    """No early attempt has been made with the present intents and contributions."""

    def intend(self, name: str, intent: m.Intent) -> None:
        if (earlier := self._intents.get(name)) is None or earlier.number < intent.number:
            self._intents[name] = intent
            self._start_over()

    def contributed(self, name: str, contribution: m.Contribute) -> None:
        intent = self._intents.pop(name, None)
        guess = intent and (intent.number, intent.layout, intent.phase)
        # Another weight may give the same rule, as when all peers have a short last batch.
        if guess != (contribution.number, contribution.layout, contribution.phase):
            self._start_over()

    def remove(self, name: str) -> None:
        self._intents.pop(name, None)
        if self._attempt and name in self._attempt.contributions:
            self._start_over()

    def lose_reducer(self, node: NodeRecord) -> None:
        if self._attempt and node.number in self._attempt.remote:
            self._start_over()

    def advance(self, step: Step | None, for_returning: bool, now: float) -> bool:
        """Begin the early attempt, once each peer that the step waits for has said what it has.

        Returns true if the planner must first wait for probes.
        """
        if not self._is_due(step):
            return False
        handed_in = step.contributions if step else {}
        guesses = {name: intent.contribution for name, intent in self._intents.items()}
        guesses |= {n: handed_in[n] for n in step.having(Standing.HANDED_IN)} if step else {}
        guesses = dict(sorted(guesses.items()))
        first = self._intents[min(self._intents)]
        rule = rule_for(self._config, guesses, 1.0, [1.0] * len(guesses))
        _, misfits = self._layouts.merge(self._layouts.expected(first.phase), guesses)
        in_phase = all(guess.phase == first.phase for guess in guesses.values())
        layout = union(guesses.values()) if in_phase and not misfits else None
        if not (rule and layout and layout.nbytes > m.INLINE_BYTES):
            self._untried = False
            return False
        self._attempt = self._attempts.launch(
            guesses, layout, rule, for_returning, now, first.order
        )
        self._made += bool(self._attempt)
        self._untried = not self._attempt
        return self._untried

    def report(self, node: NodeRecord, report: Report, payload: Any, now: float) -> None:
        """Keep a report on the early attempt. After a failure, the step's own attempt judges."""
        attempt = self._attempt
        if not attempt or (report.step, report.attempt) != (attempt.step, attempt.number):
            return
        own, reduces = node.number == COORDINATOR, node.number in attempt.shares
        match report:
            case m.UploadProgress() if reduces:
                self._attempts.count_progress(attempt, node, report, now)
            case m.ShareFailed() | m.Interrupted() if reduces or node.number in attempt.peers:
                self._drop()
            case m.UploadComplete(contributor=number) if own:
                self._reports[m.UploadComplete, number] = node, report, payload
            case m.ShareReduced() if reduces:
                self._reports.setdefault((m.ShareReduced, node.number), (node, report, payload))
            case m.Downloaded() if node.number in attempt.peers:
                self._reports[m.Downloaded, node.number] = node, report, payload

    def adopt(
        self,
        step: Step,
        contributions: dict[str, m.Contribute],
        layout: Layout,
        rule: Rule,
        now: float,
    ) -> bool:
        """Make the early attempt the step's if it sums just this, or else drop it."""
        attempt, reports = self._attempt, self._reports
        guessed = attempt and (_numbers(attempt.contributions), attempt.layout, attempt.rule)
        if not attempt or guessed != (_numbers(contributions), layout, rule):
            self._drop()
            return False
        self._attempt, self._reports = None, {}
        self._attempts.adopt(step, attempt, contributions, now)
        for node, report, payload in reports.values():
            self._attempts.report(step, node, report, payload, now)
        return True

    def end_step(self) -> None:
        self._intents, self._made = {}, 0
        self._drop()

    def _is_due(self, step: Step | None) -> bool:
        if not (self._untried and self._intents):
            return False
        if self._made >= MAX_EARLY_ATTEMPTS or (step and step.attempts):
            return False
        members, handed_in = self._members, step.contributions if step else {}
        count = len(self._intents) + len(handed_in)
        if count < max(len(members) - len(members.unawaited), self._config.min_peers):
            return False
        return all(name in self._intents or name in handed_in for name in members.active())

    def _start_over(self) -> None:
        self._drop()
        self._untried = True

    def _drop(self) -> None:
        if self._attempt:
            self._attempts.release(self._attempt)
            self._attempt, self._reports = None, {}


def _numbers(contributions: dict[str, m.Contribute]) -> dict[str, int]:
    return {name: contribution.number for name, contribution in contributions.items()}
