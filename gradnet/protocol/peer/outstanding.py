"""A peer's contribution, from handing it in until it is committed or refused."""

from dataclasses import replace
from typing import Any

from gradnet.protocol.history import Delivery
from gradnet.protocol.messages import Commit, Contribute, Plan


class Outstanding:
    def __init__(self, contribution: Contribute, run_id: str) -> None:
        self.contribution = contribution
        self.runs: tuple[str, ...] = (run_id,)
        """Those that it went to. If another's commit names this peer, it means a namesake."""
        self.provisional: tuple[int, Any] | None = None
        """The checksum and payload of an attempt's result."""
        self.streamed = False
        """Whether it has had a plan."""
        self._attempt = 0  # The last one on this channel.
        self._earlier: dict[int, Any] = {}  # Those of earlier channels, by checksum.

    def renew(self, run_id: str, previous: str) -> Contribute:
        """What to hand in on a new control channel."""
        self.runs = tuple(dict.fromkeys((*self.runs, run_id)))
        if self.provisional:  # An earlier coordinator may have committed it, unknown to this one.
            self._earlier.setdefault(*self.provisional)
            self.provisional = None
        self._attempt = 0
        self.contribution = replace(self.contribution, previous=previous)
        return self.contribution

    def follow(self, plan: Plan) -> bool:
        """Whether `plan` is news. A repeat must not void a result that nobody could give again."""
        if plan.step != self.contribution.step or plan.attempt <= self._attempt:
            return False
        self._attempt, self.provisional, self.streamed = plan.attempt, None, True
        return True

    def delivery(self, commit: Commit) -> Delivery | None:
        """The provisional result, if `commit` vouches for it."""
        if self.provisional and self.provisional[0] == commit.checksum:
            return Delivery(commit, self.provisional[1])
        if commit.checksum in self._earlier:
            return Delivery(commit, self._earlier[commit.checksum])
        return None
