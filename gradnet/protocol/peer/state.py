"""A peer's state machine: it hands in contributions, and hands out each result once, in order.

Like the coordinator's, it does no I/O. A driver reports an event and carries out `actions()`.
It outlives its control channels: `hello` says how much of the run it holds.
"""

from dataclasses import replace
from logging import INFO, WARNING
from typing import Any

from gradnet.errors import GradnetError, OutOfStepError, ProtocolError
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Exchange, Log, PeerAction, Reconnect
from gradnet.protocol.fields import Position, Sketch
from gradnet.protocol.history import Delivery
from gradnet.protocol.peer.catch_up import CatchUp
from gradnet.protocol.peer.hello import HelloBuilder
from gradnet.protocol.peer.leases import PeerLeases
from gradnet.protocol.peer.outstanding import Outstanding
from gradnet.protocol.peer.participation import Participation
from gradnet.protocol.peer.results import Results
from gradnet.protocol.peer.state_transfer import PeerStateTransfer
from gradnet.protocol.peer.target_weight import PeerTargetWeight
from gradnet.protocol.peer.uplink import Uplink
from gradnet.protocol.ranges import Ranges
from gradnet.protocol.traffic import COORDINATOR
from gradnet.tensors.layout import NOTHING, Layout


class PeerState:
    """Begins with the peer's first `Hello`, and the `Welcome` that answered it."""

    def __init__(self, hello: m.Hello, welcome: m.Welcome) -> None:
        self.name = hello.name
        self.welcome = welcome
        self.waiting: str | None = None
        self.profiles: dict[str, bytes] | None = None
        self.drift: m.Resync | None = None
        """Set when the state is found to have drifted, for the driver to say where."""
        self.position = hello.claimed
        """Where the caller stands."""
        self._uplink = uplink = Uplink()
        self.results = Results(self.position)
        self.participation = Participation(self.name, hello.instance, uplink.add)
        self.sync = PeerStateTransfer(uplink.add)
        self.leases = PeerLeases(uplink.tell)
        self.target_weight = PeerTargetWeight(uplink.tell)
        self._catch_up = CatchUp(self.results, self.sync, uplink)
        self._hello = hello
        self._hello_builder = HelloBuilder(hello, welcome)
        self._outstanding: Outstanding | None = None
        self._contributions = 0
        self._expecting = False  # The caller has called `aggregate`, and has had no answer.
        self._refusal: GradnetError | None = None
        self._redial = False
        self.welcomed(welcome)

    @property
    def connected(self) -> bool:
        return self._uplink.connected

    @property
    def up(self) -> bool:
        """Whether it is linked, and has no error."""
        return self._uplink.up

    @property
    def error(self) -> GradnetError | None:
        """Why the peer can go no further than the results that it holds."""
        return self._uplink.error

    @property
    def away(self) -> bool:
        return self.results.away

    # The caller's side

    @property
    def contribution(self) -> m.Contribute | None:
        """Handed in, and neither committed nor refused yet."""
        return self._outstanding.contribution if self._outstanding else None

    @property
    def current(self) -> bool:
        return self._catch_up.current

    @property
    def wants_sketch(self) -> bool:
        """Whether the next contribution should tell of the caller's state."""
        every = self.welcome.drift_steps
        due = not self._hello_builder.bound or (
            every and (self.results.handed.step + 1) % every == 0
        )
        return bool(due and self._hello.stateful and self.current and not self.contribution)

    @property
    def caught_up(self) -> bool:
        return self._catch_up.done

    def contribute(
        self,
        weight: float,
        layout: Layout,
        data: bytes | None,
        scalars: dict[str, float],
        leases: Ranges = (),
        sketch: Sketch | None = None,
        note: bytes = b"",
        compute_seconds: float | None = None,
    ) -> bool:
        """Hand in, and return true, unless the next result is already settled or under way."""
        self._refusal, self._expecting = None, True
        step, digest, _ = self.results.handed
        if self.error or self.contribution or not self.current:
            if not (self.contribution and self.contribution.leases == leases):
                self.leases.release(leases)
            if not (self.error or self.contribution or self.sync.wanting) and weight:
                self.participation.too_late(step + 1)
            return False
        self._contributions += 1
        rest = (sketch, leases, self.leases.size, self._contributions, note, compute_seconds)
        contribution = m.Contribute(step + 1, digest, weight, layout, data, scalars, *rest)
        self._outstanding = Outstanding(contribution, self.welcome.run_id)
        self.participation.contributed = step + 1
        if contribution.empty:
            self.participation.excused = step + 1
        self._uplink.tell(contribution)
        return True

    def take(self, layout: Layout = NOTHING) -> tuple[Delivery, bool] | None:
        """The next result and whether this peer's contribution is in it, or `None` for "not yet".

        Raises the reason if it won't come, or if it doesn't fit the caller's `layout`.
        """
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise refusal
        delivery = None if self.sync.wanting else self.results.next
        if delivery is None:
            if self.error:
                raise self.error
            return None
        commit = delivery.commit
        if commit.previous != self.results.handed.digest:
            error = OutOfStepError(f"step {commit.step} builds on another result than this peer's")
            self.results.restart(self.results.handed, commit.step)
            self.fail(error)
            raise error
        if NOTHING not in (layout, commit.layout):
            commit.layout.union(layout)  # A peer that is behind has sent nothing to be refused.
        self.results.pop()
        self._expecting = False
        self.position = commit.position
        included = self.participation.handed(commit)
        self._catch_up.handed(commit.step, included)
        return delivery, included

    def accumulated(self, weight: float) -> None:
        if self.connected and self.current and not self.contribution:
            self.target_weight.report(self.results.handed.step + 1, weight)

    @property
    def should_hand_in(self) -> bool | None:
        """After `accumulated`; `None` for "not known yet"."""
        stuck = self.error or self.contribution or not self.connected or not self.current
        return True if stuck else self.target_weight.verdict()

    def set_away(self, away: bool) -> None:
        self.results.away = away
        if away:
            self._uplink.tell(m.Away())
        else:
            self._catch_up.announce()

    def ask_to_be_awaited(self) -> None:
        """For a caller that takes one result for each batch, and so can't gain by itself."""
        if not self.current and not self.sync.wanting and self.up:
            self.target_weight.worked = True
            self._catch_up.claim()

    def loaded(self) -> Position:
        """The caller has loaded what `sync.begin_loading` gave, and stands at this position."""
        snapshot, self.sync.loading = self.sync.loading, None
        assert snapshot
        self.participation.contributed, self._expecting = 0, False
        self.position = snapshot.position
        self._hello_builder.loaded(snapshot.position)
        if snapshot is self.sync.snapshot:
            self.sync.wanting, self.sync.snapshot = False, None
            self._catch_up.report_progress()
            self._catch_up.announce()
        return snapshot.position  # Else it was overtaken meanwhile, and another must be loaded.

    # The network's side

    def hello(self) -> m.Hello:
        """What to say on a new control channel."""
        return replace(
            self._hello_builder.again(self.welcome, self.results, trusted=not self.sync.wanting),
            contributed_to=self._outstanding.runs if self._outstanding else (),
            away=self.away,
            data_set=self.leases.data_set,
            leases=self.leases.held,
            profile=self._hello.profile if self.profiles is None else None,
        )

    def welcomed(self, welcome: m.Welcome) -> None:
        if outstanding := self._outstanding:
            known = welcome.run_id in outstanding.runs
            self.participation.contributed = outstanding.contribution.step if known else 0
        self.welcome, self._uplink.connected, self.waiting = welcome, True, None
        self.leases.keep(welcome.leases)
        self.target_weight.target = welcome.target_weight
        if not self._hello_builder.bound and not welcome.needs_state:
            self.position = Position(welcome.step, welcome.digest, welcome.data_position)
            self.results.restart(self.position, 0)
        self._hello_builder.bound |= not welcome.founding
        self.results.latest, self.sync.wanting = welcome.latest, False
        if welcome.needs_state:
            self._want_state()
        if welcome.commit:
            self._commit(welcome.commit)
        if self._outstanding and self.current:
            self.participation.contributed = self._outstanding.contribution.step
            self._uplink.tell(self._outstanding.renew(welcome.run_id, self.results.handed.digest))
        else:
            self._end_contribution()
        if self._expecting and self.current and not self.contribution:
            # The state or result that the caller was waiting for won't come, and its gradient is
            # gone. Only a step can answer it now.
            self.contribute(0.0, NOTHING, b"", {})

    def disconnected(self, reason: str) -> None:
        """The control channel is lost. The contribution and its provisional result are kept."""
        if self.up:
            self._redial, self.waiting = True, f"dialling the coordinator again: {reason}"
            self._catch_up.disconnected()
            self.leases.disconnected()
            self.target_weight.disconnected()
            self._uplink.cut()
            self._log(
                WARNING if self._hello_builder.bound else INFO, f"{self.name} is {self.waiting}"
            )

    def receive(self, message: m.Message) -> None:
        ours = self.contribution.step if self.contribution else None
        match message:
            case m.Commit():
                self._commit(message)
            case m.Plan() if self._outstanding and self._outstanding.follow(message):
                self._uplink.add(Exchange(message))
            case m.Refused(step, code, reason, self._contributions) if ours and code != "protocol":
                self._end_contribution()
                self.participation.contributed, self._expecting = 0, False
                self._refusal = m.ERRORS[code](f"step {step} refuses {self.name}: {reason}")
            case m.Awaited():
                self._catch_up.answered()
            case m.GroupWeight():
                self.target_weight.tallied(message)
            case m.Lent():
                self.leases.lent(message)
            case m.Revoked():
                self.leases.keep(())
            case m.Resync(drifted) if self._hello.stateful:
                self.drift = message if drifted else None
                self._want_state()
            case m.Donate(transfer) if self._hello.stateful:
                self.sync.requests += [] if self.sync.wanting else [transfer]
            case m.Snapshot() if self._catch_up.follow(message):
                pass
            case m.Profiles(by_name):
                self.profiles = by_name
            case m.Notice(text, warning, unusable):
                self.participation.excused = unusable or self.participation.excused
                self.waiting = text if ours or self.sync.wanting else None
                self._log(WARNING if warning else INFO, text)
            case m.Dismissed("retry", reason):
                self.disconnected(reason)
            case m.Dismissed("start_over", reason):
                self.disconnected(reason)
                self._hello_builder.start_over(self.position, self.welcome)
            case m.Dismissed(code, reason):
                self.fail(m.ERRORS[code](f"{self.name} is out of the run: {reason}"))
            case m.Heartbeat() | m.Plan() | m.Refused():
                pass
            case _:
                kind = type(message).__name__
                self.fail(ProtocolError(f"the coordinator's {kind} is out of turn"))

    def heartbeat(self, downloaded: int) -> None:
        self._uplink.tell(m.Heartbeat(downloaded, self.target_weight.worked, self.position.step))
        self.target_weight.worked = False

    def downloaded(self, plan: m.Plan, checksum: int, payload: Any) -> None:
        if self._outstanding:
            self._outstanding.provisional = (checksum, payload)
        self._uplink.tell(m.Downloaded(plan.step, plan.attempt, checksum))

    def interrupted(self, plan: m.Plan, reason: str, node: int = COORDINATOR) -> None:
        self._uplink.tell(m.Interrupted(plan.step, plan.attempt, reason, node))

    def fetched(self, delivery: Delivery) -> bool:
        """Take a result that `Fetch` asked for. Return whether there is room for another."""
        return self._catch_up.fetched(delivery)

    def fetch_ended(self, error: GradnetError | None) -> None:
        if self._catch_up.fetch_ended(error) or not error:
            return
        if isinstance(error, OutOfStepError) and self._hello.stateful:
            self._log(WARNING, f"{self.name} has fallen behind; its next aggregate resyncs it")
            self._want_state()
        else:
            self.fail(error)

    def fail(self, error: GradnetError) -> None:
        """End the membership. The first reason stands."""
        if not self.error:
            self._uplink.tell(m.Leave())
            self._uplink.error = error
            self._end_contribution()
            self.sync.forget()

    def actions(self) -> list[PeerAction]:
        """Draw the consequences of the events so far, and hand them over."""
        if self._redial and not self.error and not self.sync.loading:  # `hello` is yet to change.
            self._redial = False
            self._uplink.add(Reconnect())
        self._catch_up.advance()
        return self._uplink.take()

    def _log(self, level: int, text: str) -> None:
        self._uplink.add(Log(level, text))

    def _commit(self, commit: m.Commit) -> None:
        if commit.data is not None and len(commit.data) != commit.nbytes:
            reason = f"malformed Commit: it carries {len(commit.data)} bytes, not {commit.nbytes}"
            self.fail(ProtocolError(reason))
            return
        self._hello_builder.committed(commit)
        self.results.learn(commit)
        if self.sync.wanting and not self.sync.snapshot:
            pass
        elif commit.skipped or commit.data is not None:
            self.results.store(Delivery(commit, commit.data))
        elif self._outstanding and (delivery := self._outstanding.delivery(commit)):
            self.results.store(delivery)
        if self.contribution and self.contribution.step <= commit.step:
            included = commit.includes(self.name, self._hello.instance)
            used = self.contribution.leases if included else ()
            self.leases.settled(used, commit.data_position)
            self._end_contribution()

    def _end_contribution(self) -> None:
        if outstanding := self._outstanding:
            self.leases.release(outstanding.contribution.leases)
            self._outstanding = self.waiting = None
            if outstanding.streamed:
                self._uplink.add(Exchange(None))

    def _want_state(self) -> None:
        self._end_contribution()
        self._catch_up.want_state(self.position)
        self.target_weight.disconnected()  # The weight that it reported is void.
