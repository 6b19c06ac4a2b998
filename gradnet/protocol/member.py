"""A peer's state machine: it hands in contributions, and hands out each result once, in order.

Like the coordinator's, it does no I/O. A driver reports an event and carries out `actions()`.
"""

from logging import INFO, WARNING
from typing import Any

from gradnet.errors import GradnetError, OutOfStepError, ProtocolError
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Fetch, Log, PeerAction, Tell, Transfer
from gradnet.protocol.history import Delivery
from gradnet.tensors.layout import Layout

INBOX_BYTES = 256 * 2**20
INBOX_STEPS = 10_000
"""How far ahead of its caller a peer collects results. Two fit, whatever their size."""

_MAX_FETCH_FAILURES = 3
_WARN_AT = (3, 30, 300, 3000)


class Member:
    def __init__(self, name: str, welcome: m.Welcome) -> None:
        self.name = name
        self.handed = welcome.step
        """The last step whose result the caller has."""
        self.latest = welcome.latest
        """The last step known to have committed."""
        self.contribution: m.Contribute | None = None
        """Handed in, and neither committed nor refused yet."""
        self.error: GradnetError | None = None
        """Why the peer can go no further than the results that it holds."""
        self.waiting: str | None = None
        self.included_steps = 0
        self.missed_steps = 0
        self._digest = welcome.digest
        self._inbox: dict[int, Delivery] = {}
        self._held = welcome.step  # The inbox has every result up to this step.
        self._largest = 1
        self._offered = 0  # The last step to which a contribution went.
        self._refusal: GradnetError | None = None
        self._provisional: tuple[int, Any] | None = None  # Checksum and payload.
        self._fetching = False
        self._fetch_failures = 0
        self._last_fetched = 0
        self._unanswered = 0  # `CaughtUp` messages.
        self._wasted = 0  # Gradients in a row that were in no result.
        self._actions: list[PeerAction] = []

    # The caller's side

    def contribute(
        self, weight: float, layout: Layout, data: bytes | None, scalars: dict[str, float]
    ) -> bool:
        """Hand in, and return true, unless the next result is already settled or under way."""
        self._refusal = None
        if self.error or self.contribution:
            return False
        if self.handed < self.latest:
            if self._offered != self.handed + 1:
                self._waste()
            return False
        self._offered = self.handed + 1
        self.contribution = m.Contribute(self._offered, self._digest, weight, layout, data, scalars)
        self._actions.append(Tell(self.contribution))
        return True

    @property
    def caught_up(self) -> bool:
        """Whether no further result is known of, or about to be."""
        return self.handed == self.latest and (not self._unanswered or self.error is not None)

    def take(self) -> tuple[Delivery, bool] | None:
        """The next result and whether this peer's contribution is in it, or `None` for "not yet".

        Raises the reason if it won't come.
        """
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise refusal
        delivery = self._inbox.pop(self.handed + 1, None)
        if delivery is None:
            if self.error:
                raise self.error
            return None
        commit = delivery.commit
        if commit.previous != self._digest:
            error = OutOfStepError(f"step {commit.step} builds on another result than this peer's")
            self._inbox.clear()
            self.fail(error)
            raise error
        self.handed, self._digest = commit.step, commit.digest
        included = self._offered == commit.step and self.name in commit.contributors
        if included:
            self.included_steps += 1
            self._wasted = 0
        else:
            self.missed_steps += 1
            if self._offered == commit.step:
                self._waste()
        # A contributor that had to fetch its result may have been given up on while downloading.
        awaited = included and commit.step != self._last_fetched
        if self.handed == self.latest and not self.error and not awaited:
            self._unanswered += 1
            self._actions.append(Tell(m.CaughtUp(self.handed)))
        return delivery, included

    # The network's side

    def receive(self, message: m.Message) -> None:
        ours = self.contribution.step if self.contribution else None
        match message:
            case m.Commit(data=bytes(data)) if len(data) != message.nbytes:
                reason = f"malformed Commit: it carries {len(data)} bytes, not {message.nbytes}"
                self.fail(ProtocolError(reason))
            case m.Commit():
                self._commit(message)
            case m.Plan(step) if step == ours:
                self._provisional = None
                self._actions.append(Transfer(message))
            case m.Refused(step, code, reason) if step == ours and code != "protocol":
                self._end_contribution()
                self._offered = 0
                self._refusal = m.ERRORS[code](f"step {step} refuses {self.name}: {reason}")
            case m.Awaited():
                self._unanswered = max(0, self._unanswered - 1)
            case m.Notice(text, warning):
                self.waiting = text if ours else None
                self._actions.append(Log(WARNING if warning else INFO, text))
            case m.Dismissed(code, reason):
                self.fail(m.ERRORS[code](f"{self.name} is out of the run: {reason}"))
            case m.Heartbeat() | m.Plan() | m.Refused():
                pass
            case _:
                self.fail(
                    ProtocolError(f"the coordinator's {type(message).__name__} is out of turn")
                )

    def downloaded(self, plan: m.Plan, checksum: int, payload: Any) -> None:
        self._provisional = (checksum, payload)
        self._actions.append(Tell(m.Downloaded(plan.step, plan.attempt)))

    def interrupted(self, plan: m.Plan, reason: str) -> None:
        self._actions.append(Tell(m.Interrupted(plan.step, plan.attempt, reason)))

    def fetched(self, delivery: Delivery) -> bool:
        """Take a result that `Fetch` asked for. Return whether there is room for another."""
        self._fetch_failures = 0
        self._last_fetched = delivery.commit.step
        self._store(delivery)
        return self._has_room(self._held + 1)

    def fetch_ended(self, error: GradnetError | None) -> None:
        self._fetching = False
        if error:
            self._fetch_failures += 1
            if isinstance(error, OutOfStepError) or self._fetch_failures >= _MAX_FETCH_FAILURES:
                self.fail(error)

    def fail(self, error: GradnetError) -> None:
        """End the membership. The first reason stands."""
        if not self.error:
            self.error = error
            self._actions.append(Tell(m.Leave()))
            self._end_contribution()

    def actions(self) -> list[PeerAction]:
        """Draw the consequences of the events so far, and hand them over."""
        first = self._held + 1
        if first <= self.latest and not self._fetching and not self.error and self._has_room(first):
            self._fetching = True
            last = min((step - 1 for step in self._inbox if step > first), default=self.latest)
            self._actions.append(Fetch(first, last))
        actions, self._actions = self._actions, []
        return actions

    def _commit(self, commit: m.Commit) -> None:
        if commit.step <= self.latest:
            return
        self.latest = commit.step
        self._largest = max(self._largest, commit.nbytes)
        if commit.skipped or commit.data is not None:
            self._store(Delivery(commit, commit.data))
        elif self._provisional and self._provisional[0] == commit.checksum:
            self._store(Delivery(commit, self._provisional[1]))
        self._end_contribution()

    def _store(self, delivery: Delivery) -> None:
        step = delivery.commit.step
        self._largest = max(self._largest, delivery.commit.nbytes)
        if step > self._held and self._has_room(step):
            self._inbox[step] = delivery
            self.latest = max(self.latest, step)
            while self._held + 1 in self._inbox:
                self._held += 1

    def _has_room(self, step: int) -> bool:
        return step - self.handed <= min(INBOX_STEPS, max(2, INBOX_BYTES // self._largest))

    def _end_contribution(self) -> None:
        if self.contribution:
            self.contribution = self._provisional = self.waiting = None
            self._actions.append(Transfer(None))

    def _waste(self) -> None:
        self._wasted += 1
        if self._wasted in _WARN_AT:
            text = (
                f"{self.name} was left out {self._wasted} times in a row. After each aggregate, "
                "apply the results of missed() before computing the next gradient. If this peer "
                "is just slow, raise the coordinator's timeout or set target_weight"
            )
            self._actions.append(Log(WARNING, text))
