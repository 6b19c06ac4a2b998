"""A peer's state machine: it hands in contributions, and hands out each result once, in order.

Like the coordinator's, it does no I/O. A driver reports an event and carries out `actions()`.
It outlives its control channels: `hello` says how much of the run it holds.
"""

from dataclasses import replace
from logging import INFO, WARNING
from typing import Any

from gradnet.errors import GradnetError, OutOfStepError, ProtocolError
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Fetch, Log, PeerAction, Reconnect, Tell, Transfer
from gradnet.protocol.fields import Position, Sketch
from gradnet.protocol.greeting import Greeting
from gradnet.protocol.history import Delivery
from gradnet.protocol.inbox import Inbox
from gradnet.protocol.loans import Loans
from gradnet.protocol.offer import Offer
from gradnet.protocol.pace import Pace
from gradnet.protocol.ranges import Ranges
from gradnet.protocol.sync import StateSync
from gradnet.protocol.traffic import COORDINATOR
from gradnet.protocol.turnout import Turnout
from gradnet.tensors.layout import NOTHING, Layout

_MAX_FETCHES = 3  # In a row that fail, while the control channel is well.


class Member:
    """Begins with the peer's first `Hello`, and the `Welcome` that answered it."""

    def __init__(self, hello: m.Hello, welcome: m.Welcome) -> None:
        self.name = hello.name
        self.welcome = welcome
        self.linked = False
        self.error: GradnetError | None = None
        """Why the peer can go no further than the results that it holds."""
        self.waiting: str | None = None
        self.away = False
        self.profiles: dict[str, bytes] | None = None
        self.drift: m.Resync | None = None
        """Set when the state is found to have drifted, for the driver to say where."""
        self._actions: list[PeerAction] = []
        self.turnout = Turnout(self.name, hello.instance, self._act)
        self.sync = StateSync(self._act)
        self.loans = Loans(self._tell)
        self.pace = Pace(self._tell)
        self.position = hello.claimed
        """Where the caller stands."""
        self.inbox = Inbox(self.position, 0)
        self._hello = hello
        self._greeting = Greeting(hello, welcome)
        self._offer: Offer | None = None
        self._offers = 0
        self._expecting = False  # The caller has called `aggregate`, and has had no answer.
        self._refusal: GradnetError | None = None
        self._fetch_failures = 0
        self._last_fetched = 0
        self._unanswered = 0  # `CaughtUp` messages.
        self._following: m.Following | None = None  # The last one sent.
        self._last_transfer = 0  # On this link. A `Snapshot` that comes again is void.
        self._redial = False
        self.welcomed(welcome)

    # The caller's side

    @property
    def contribution(self) -> m.Contribute | None:
        """Handed in, and neither committed nor refused yet."""
        return self._offer.contribution if self._offer else None

    @property
    def current(self) -> bool:
        """Whether the caller stands at the latest step, so that its gradient is of use."""
        return not self.sync.wanting and self.inbox.handed.step == self.inbox.latest

    @property
    def wants_sketch(self) -> bool:
        """Whether the next contribution should tell of the caller's state."""
        every = self.welcome.drift_steps
        due = not self._greeting.bound or (every and (self.inbox.handed.step + 1) % every == 0)
        return bool(due and self._hello.stateful and self.current and not self.contribution)

    @property
    def caught_up(self) -> bool:
        """Whether no further result is known of, or about to be."""
        if self.sync.wanting:
            return True  # Nothing can follow on the caller's state.
        return self.current and (not self._unanswered or self.error is not None)

    def contribute(
        self,
        weight: float,
        layout: Layout,
        data: bytes | None,
        scalars: dict[str, float],
        leases: Ranges = (),
        sketch: Sketch | None = None,
        note: bytes = b"",
    ) -> bool:
        """Hand in, and return true, unless the next result is already settled or under way."""
        self._refusal, self._expecting = None, True
        step, digest, _ = self.inbox.handed
        if self.error or self.contribution or not self.current:
            if not (self.contribution and self.contribution.leases == leases):
                self.loans.release(leases)
            if not (self.error or self.contribution or self.sync.wanting) and weight:
                self.turnout.too_late(step + 1)
            return False
        self._offers += 1
        size, number = self.loans.size, self._offers
        contribution = m.Contribute(
            step + 1, digest, weight, layout, data, scalars, sketch, leases, size, number, note
        )
        self._offer = Offer(contribution, self.welcome.run_id)
        self.turnout.offered = step + 1
        if contribution.empty:
            self.turnout.excused = step + 1
        self._tell(contribution)
        return True

    def take(self, layout: Layout = NOTHING) -> tuple[Delivery, bool] | None:
        """The next result and whether this peer's contribution is in it, or `None` for "not yet".

        Raises the reason if it won't come, or if it doesn't fit the caller's `layout`.
        """
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise refusal
        delivery = None if self.sync.wanting else self.inbox.next
        if delivery is None:
            if self.error:
                raise self.error
            return None
        commit = delivery.commit
        if commit.previous != self.inbox.handed.digest:
            error = OutOfStepError(f"step {commit.step} builds on another result than this peer's")
            self.inbox = Inbox(self.inbox.handed, commit.step)
            self.fail(error)
            raise error
        if NOTHING not in (layout, commit.layout):
            commit.layout.union(layout)  # A peer that is behind has sent nothing to be refused.
        self.inbox.pop()
        self._expecting = False
        self.position = commit.position
        included = self.turnout.handed(commit)
        # A contributor that had to fetch its result may have been given up on while downloading.
        if not included or commit.step == self._last_fetched:
            self._announce_caught_up()
        return delivery, included

    def accumulated(self, weight: float) -> None:
        if self.linked and self.current and not self.contribution:
            self.pace.report(self.inbox.handed.step + 1, weight)

    @property
    def should_hand_in(self) -> bool | None:
        """After `accumulated`; `None` for "not known yet"."""
        stuck = self.error or self.contribution or not self.linked or not self.current
        return True if stuck else self.pace.verdict()

    def set_away(self, away: bool) -> None:
        self.away = self.inbox.away = away
        if away:
            self._tell(m.Away())
        else:
            self._announce_caught_up()

    def ask_to_be_awaited(self) -> None:
        """For a caller that takes one result for each batch, and so can't gain by itself."""
        if not self.current and not self.sync.wanting and self.linked and not self.error:
            self.pace.worked = True
            self._unanswered += 1
            self._tell(m.CaughtUp(self.inbox.latest))

    def loaded(self) -> Position:
        """The caller has loaded what `sync.begin_loading` gave, and stands at this position."""
        snapshot, self.sync.loading = self.sync.loading, None
        assert snapshot
        self.turnout.offered, self._expecting = 0, False
        self.position = snapshot.position
        self._greeting.loaded(snapshot.position)
        if snapshot is self.sync.snapshot:
            self.sync.wanting, self.sync.snapshot = False, None
            self._report_progress()
            self._announce_caught_up()
        return snapshot.position  # Else it was overtaken meanwhile, and another must be loaded.

    # The network's side

    def hello(self) -> m.Hello:
        """What to say on a new control channel."""
        return replace(
            self._greeting.again(self.welcome, self.inbox, trusted=not self.sync.wanting),
            offered_to=self._offer.runs if self._offer else (),
            away=self.away,
            data_set=self.loans.data_set,
            leases=self.loans.held,
            profile=self._hello.profile if self.profiles is None else None,
        )

    def welcomed(self, welcome: m.Welcome) -> None:
        if offer := self._offer:
            self.turnout.offered = offer.contribution.step if welcome.run_id in offer.runs else 0
        self.welcome, self.linked, self.waiting = welcome, True, None
        self.loans.keep(welcome.leases)
        self.pace.target = welcome.target_weight
        if not self._greeting.bound and not welcome.needs_state:
            self.position = Position(welcome.step, welcome.digest, welcome.data_position)
            self.inbox = Inbox(self.position, 0)
        self._greeting.bound |= not welcome.founding
        self.inbox.latest, self.sync.wanting = welcome.latest, False
        if welcome.needs_state:
            self._want_state()
        if welcome.commit:
            self._commit(welcome.commit)
        if self._offer and self.current:
            self.turnout.offered = self._offer.contribution.step
            self._tell(self._offer.renew(welcome.run_id, self.inbox.handed.digest))
        else:
            self._end_contribution()
        if self._expecting and self.current and not self.contribution:
            # The state or result that the caller was waiting for won't come, and its gradient is
            # gone. Only a step can answer it now.
            self.contribute(0.0, NOTHING, b"", {})

    def disconnected(self, reason: str) -> None:
        """The control channel is lost. The contribution and its provisional result are kept."""
        if self.linked and not self.error:
            self.linked, self._redial = False, True
            self.waiting = f"dialling the coordinator again: {reason}"
            self._unanswered = self._fetch_failures = self._last_transfer = 0
            self._following = None
            self.inbox.forget_beyond_held()
            self.inbox.joining = False
            self.sync.forget()
            self.loans.disconnected()
            self.pace.disconnected()
            self._actions = [action for action in self._actions if isinstance(action, Log)]
            self._act(
                Log(WARNING if self._greeting.bound else INFO, f"{self.name} is {self.waiting}")
            )

    def receive(self, message: m.Message) -> None:
        ours = self.contribution.step if self.contribution else None
        match message:
            case m.Commit():
                self._commit(message)
            case m.Plan() if self._offer and self._offer.follow(message):
                self._act(Transfer(message))
            case m.Refused(step, code, reason, self._offers) if ours and code != "protocol":
                self._end_contribution()
                self.turnout.offered, self._expecting = 0, False
                self._refusal = m.ERRORS[code](f"step {step} refuses {self.name}: {reason}")
            case m.Awaited():
                self._unanswered = max(0, self._unanswered - 1)
            case m.Tally():
                self.pace.tallied(message)
            case m.Lent():
                self.loans.lent(message)
            case m.Revoked():
                self.loans.keep(())
            case m.Resync(drifted) if self._hello.stateful:
                self.drift = message if drifted else None
                self._want_state()
            case m.Donate(transfer) if self._hello.stateful:
                self.sync.requests += [] if self.sync.wanting else [transfer]
            case m.Snapshot(transfer) if transfer <= self._last_transfer:
                pass
            case m.Snapshot(transfer) if self.sync.wanting:
                self._last_transfer = transfer
                self._act(Fetch(range(0)))
                self.inbox = Inbox(message.position, self.inbox.latest, joining=True)
                self.sync.offered(message)
            case m.Profiles(by_name):
                self.profiles = by_name
            case m.Notice(text, warning, unusable):
                self.turnout.excused = unusable or self.turnout.excused
                self.waiting = text if ours or self.sync.wanting else None
                self._act(Log(WARNING if warning else INFO, text))
            case m.Dismissed("retry", reason):
                self.disconnected(reason)
            case m.Dismissed(code, reason):
                self.fail(m.ERRORS[code](f"{self.name} is out of the run: {reason}"))
            case m.Heartbeat() | m.Plan() | m.Refused():
                pass
            case _:
                kind = type(message).__name__
                self.fail(ProtocolError(f"the coordinator's {kind} is out of turn"))

    def heartbeat(self, downloaded: int) -> None:
        self._tell(m.Heartbeat(downloaded, self.pace.worked))
        self.pace.worked = False

    def downloaded(self, plan: m.Plan, checksum: int, payload: Any) -> None:
        if self._offer:
            self._offer.provisional = (checksum, payload)
        self._tell(m.Downloaded(plan.step, plan.attempt, checksum))

    def interrupted(self, plan: m.Plan, reason: str, node: int = COORDINATOR) -> None:
        self._tell(m.Interrupted(plan.step, plan.attempt, reason, node))

    def fetched(self, delivery: Delivery) -> bool:
        """Take a result that `Fetch` asked for. Return whether there is room for another."""
        self._fetch_failures = 0
        self._last_fetched = delivery.commit.step
        self.inbox.store(delivery)
        return self.inbox.has_room(self.inbox.held.step + 1)

    def fetch_ended(self, error: GradnetError | None) -> None:
        self.inbox.fetching = False
        self._fetch_failures += error is not None
        if isinstance(error, OutOfStepError) and self._hello.stateful:
            self._act(Log(WARNING, f"{self.name} has fallen behind; its next aggregate resyncs it"))
            self._want_state()
        elif error and (isinstance(error, OutOfStepError) or self._fetch_failures >= _MAX_FETCHES):
            self.fail(error)

    def fail(self, error: GradnetError) -> None:
        """End the membership. The first reason stands."""
        if not self.error:
            self._tell(m.Leave())
            self.error = error
            self._end_contribution()
            self.sync.forget()

    def actions(self) -> list[PeerAction]:
        """Draw the consequences of the events so far, and hand them over."""
        if self._redial and not self.error and not self.sync.loading:  # `hello` is yet to change.
            self._redial = False
            self._act(Reconnect())
        if self.linked and not self.error and (self.sync.snapshot or not self.sync.wanting):
            if fetch := self.inbox.fetch():
                self._act(fetch)
            self._report_progress()
        actions, self._actions = self._actions, []
        return actions

    def _act(self, action: PeerAction) -> None:
        self._actions.append(action)

    def _tell(self, message: m.FromPeer) -> None:
        if self.linked and not self.error:
            self._act(Tell(message))

    def _commit(self, commit: m.Commit) -> None:
        if commit.data is not None and len(commit.data) != commit.nbytes:
            reason = f"malformed Commit: it carries {len(commit.data)} bytes, not {commit.nbytes}"
            self.fail(ProtocolError(reason))
            return
        self._greeting.committed(commit)
        self.inbox.learn(commit)
        if self.sync.wanting and not self.sync.snapshot:
            pass
        elif commit.skipped or commit.data is not None:
            self.inbox.store(Delivery(commit, commit.data))
        elif self._offer and (delivery := self._offer.delivery(commit)):
            self.inbox.store(delivery)
        if self.contribution and self.contribution.step <= commit.step:
            included = commit.includes(self.name, self._hello.instance)
            used = self.contribution.leases if included else ()
            self.loans.settled(used, commit.data_position)
            self._end_contribution()

    def _end_contribution(self) -> None:
        if self.contribution:
            self.loans.release(self.contribution.leases)
            self._offer = self.waiting = None
            self._act(Transfer(None))

    def _want_state(self) -> None:
        self._end_contribution()
        self._act(Fetch(range(0)))
        self.inbox = Inbox(self.position, self.inbox.latest)
        self.sync.want()
        self.pace.disconnected()  # What it has accumulated is void, and so is the answer to that.

    def _announce_caught_up(self) -> None:
        if self.current and self.linked and not self.away and not self.error:
            self.inbox.joining = False
            self._unanswered += 1
            self._tell(m.CaughtUp(self.inbox.handed.step))

    def _report_progress(self) -> None:
        if self.inbox.joining:
            handed = None if self.sync.wanting else self.inbox.handed.step
            progress = m.Following(self.inbox.held.step, handed)
            if progress != self._following:
                self._following = progress
                self._tell(progress)
