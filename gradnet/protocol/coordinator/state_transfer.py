"""Gives joiners the group's state: each downloads a donor's snapshot, and replays later results.

Steps go on meanwhile. They are held only for a joiner that would otherwise never arrive.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from logging import INFO, WARNING

from gradnet.protocol import messages as m
from gradnet.protocol.actions import EndRelay, OpenRelay, Outbox
from gradnet.protocol.coordinator.drift import Origin
from gradnet.protocol.coordinator.members import MemberRecord, Membership, Validity
from gradnet.protocol.coordinator.step import Step
from gradnet.protocol.fields import Route
from gradnet.protocol.history import History
from gradnet.protocol.planning.routes import Routes
from gradnet.settings.limits import too_large
from gradnet.settings.models import CoordinatorConfig
from gradnet.settings.timing import FIRST_NOTICE_SECONDS, notice_is_due
from gradnet.tensors.framing import framing_of

MAX_BROKEN_TRANSFERS = 5
"""A joiner gets an error once this many transfers from living donors have broken."""

_WINDOW_STEPS = 3  # Whether a joiner gains is judged over this many steps or more.


@dataclass(slots=True)
class _Joiner:
    member: MemberRecord
    asked_at: float
    inventory: bytes = b""
    transfer: int = 0
    donor: MemberRecord | None = None
    origin: Origin = None
    """`Drift.origin` when the donor was chosen."""
    route: Route | None = None
    """The way to the donor, unless the coordinator relays the snapshot."""
    dial_seconds: float = 0.0
    """The time left in which it may find that this route fails. Its timeout waits for that."""
    last_donor: MemberRecord | None = None
    breaks: int = 0
    downloaded_step: int | None = None
    """The last result that it has downloaded, once there is a snapshot."""
    delivered_step: int | None = None
    """The last result that its caller has taken, once it has loaded the snapshot."""
    waited: float = 0.0
    """Seconds for which it has waited for this donor's snapshot."""
    unserved: float = 0.0
    """Seconds for which it has waited for any donor's."""
    idle: float = 0.0
    """Seconds since it last made progress."""
    held_up: float = 0.0
    """Seconds for which steps have waited for it."""
    window: tuple[float, int, int] | None = None
    """When its pace was last judged, the latest step then, and how far it was behind."""
    lagging: bool = False

    @property
    def loading(self) -> bool:
        return self.downloaded_step is not None and self.delivered_step is None


@dataclass(eq=False)
class CoordinatorStateTransfer:
    _config: CoordinatorConfig
    _members: Membership
    _history: History
    _routes: Routes
    _dismiss: Callable[[MemberRecord, m.Code, str], None]
    _out: Outbox
    _joiners: dict[str, _Joiner] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self._joiners)

    def ask(self, member: MemberRecord, inventory: bytes, now: float) -> None:
        joiner = self._joiners.setdefault(member.name, _Joiner(member, now))
        joiner.inventory = inventory
        self._start_over(joiner)

    def remove(self, name: str) -> None:
        """The peer has caught up, or gone."""
        if joiner := self._joiners.pop(name, None):
            self._start_over(joiner)

    def following(self, member: MemberRecord, progress: m.Following) -> bool:
        """Take a joiner's progress. Returns whether it has just loaded the state."""
        joiner = self._joiners.get(member.name)
        if not joiner or joiner.downloaded_step is None:
            return False
        if loaded := progress.delivered_step is not None and joiner.delivered_step is None:
            self._out.add(EndRelay(joiner.transfer))
            member.validate_state()
        joiner.downloaded_step = progress.downloaded_step
        joiner.delivered_step, joiner.idle = progress.delivered_step, 0.0
        return loaded

    def arrived(self, member: MemberRecord) -> None:
        """Its node holds the snapshot. From now on it stands in for a donor that has left."""
        if (joiner := self._joiners.get(member.name)) and joiner.loading:
            member.validate_state()

    def outdated(self, origin: Origin) -> list[MemberRecord]:
        """The joiners whose donor was chosen when the run was to start from another state."""
        return [j.member for j in self._joiners.values() if j.donor and j.origin != origin]

    def dialling(self) -> list[str]:
        """The joiners that may be dialling their donor in vain, which is not their fault."""
        return [name for name, j in self._joiners.items() if j.dial_seconds > 0 and j.loading]

    def arriving(self) -> list[str]:
        """The joiners that have a snapshot on its way, and have not stopped moving."""
        limit = self._config.timeout
        return [name for name, j in self._joiners.items() if j.loading and j.idle < limit]

    def downloading(self, name: str) -> None:
        if joiner := self._joiners.get(name):
            joiner.idle = 0.0

    def find_donors(self, step: Step | None, origin: Origin, handover: bool) -> None:
        """A donor has handed in, or stays for a `handover`: it waits at a step boundary."""
        handed_in = step.contributions if step else {}
        # This is called after every event, so it looks through the members only if it may act.
        donors = [j.donor for j in self._joiners.values() if j.downloaded_step is None]
        if all(self._is_sound(each) if each else not (handed_in or handover) for each in donors):
            return
        valid = self._members.having(Validity.VALID)
        healthy = [member for member in valid if member.presence in ("active", "left")]
        healthy = [member for member in healthy if not member.suspect] or healthy
        load = Counter(joiner.donor.name for joiner in self._unloaded() if joiner.donor)
        for joiner in self._joiners.values():
            if joiner.downloaded_step is None and joiner.donor and joiner.donor not in healthy:
                self._start_over(joiner)
            if joiner.donor:
                continue
            others = [member for member in healthy if member is not joiner.last_donor] or healthy
            ready = [each for each in others if each.name in handed_in or each.presence == "left"]
            if ready:
                direct = [member for member in ready if self._may_dial(joiner, member)]
                donor = min(ready, key=lambda member: (load[member.name], member not in direct))
                load[donor.name] += 1
                self._order(joiner, donor, donor in direct, origin)

    def without_snapshot(self, seconds: float = 0.0) -> list[MemberRecord]:
        """The joiners that have no snapshot, and have waited for one for at least `seconds`."""
        joiners = self._joiners.values()
        return [j.member for j in joiners if j.downloaded_step is None and j.unserved >= seconds]

    def owing_snapshot(self) -> list[MemberRecord]:
        return [j.donor for j in self._joiners.values() if j.donor and j.downloaded_step is None]

    @property
    def loading(self) -> bool:
        """Whether some joiner has a snapshot on its way, and so may soon be a donor itself."""
        return any(j.loading for j in self._joiners.values())

    def waits(self, now: float) -> list[tuple[str, list[str], str, float]]:
        """For each joiner that has yet to load a state: its name, for whom, why and how long."""
        waits = []
        for name, joiner in self._joiners.items():
            if joiner.delivered_step is None:
                donors, whom = self._donors_of(joiner)
                verb = "waiting for" if joiner.downloaded_step is None else "downloading"
                waits.append((name, donors, f"{verb} the state of {whom}", now - joiner.asked_at))
        return waits

    def holding(self, step: Step) -> list[str]:
        """The joiners for which `step` must wait. One that has stopped moving holds nothing."""
        history, layout = self._history, step.layout if self._joiners else None
        nbytes = framing_of(layout, self._config.compression).nbytes if layout else 0
        return [
            name
            for name, joiner in self._joiners.items()
            if joiner.downloaded_step is not None
            and joiner.idle < self._config.timeout
            and (joiner.lagging or history.would_drop(joiner.downloaded_step + 1, nbytes))
        ]

    def tick(self, now: float, seconds: float, holding: list[str]) -> None:
        """Let `seconds` pass, in which steps have waited for the joiners in `holding`."""
        for name, joiner in self._joiners.items():
            joiner.idle += seconds
            joiner.dial_seconds -= seconds if joiner.loading else 0
            joiner.held_up += seconds if name in holding else 0
            if joiner.downloaded_step is None:
                joiner.unserved += seconds
                self._announce(joiner, seconds)
            elif joiner.delivered_step is not None and not joiner.lagging:
                self._judge(joiner, self._history.latest - joiner.delivered_step, now)
        limit = self._config.catch_up_timeout
        for member in [j.member for j in self._joiners.values() if j.held_up >= limit]:
            reason = (
                f"steps have waited {limit:g} s for it to catch up; it needs a faster link, or the "
                "coordinator a longer catch_up_timeout"
            )
            self._dismiss(member, "out_of_step", reason)

    def pass_on(self, donor: MemberRecord, snapshot: m.Snapshot) -> None:
        joiner = self._by_transfer(snapshot.transfer)
        if not joiner or joiner.donor is not donor or joiner.downloaded_step is not None:
            return
        if snapshot.nbytes > (most := self._config.max_state_bytes):  # Another donor may do.
            self.broke(donor, snapshot.transfer, too_large("state", snapshot.nbytes, most))
            return
        step = snapshot.position.step
        if not self._history.oldest - 1 <= step <= self._history.latest:
            self._start_over(joiner)  # The run has left it behind already.
            return
        joiner.downloaded_step, joiner.idle, joiner.unserved = step, 0.0, 0.0
        joiner.dial_seconds = 2 * self._config.heartbeat_timeout if joiner.route else 0.0
        self._out.send(joiner.member.channel_id, replace(snapshot, route=joiner.route))
        what = f"the state of step {step} ({snapshot.nbytes} bytes)"
        how = ", directly" if joiner.route else ""
        self._out.log(INFO, f"{joiner.member.name} downloads {what} from {donor.name}{how}")

    def broke(self, member: MemberRecord, transfer: int, reason: str) -> None:
        """Start over with another donor, unless the joiner has had all its tries."""
        joiner = self._by_transfer(transfer)
        if not joiner or not joiner.donor or member not in (joiner.member, joiner.donor):
            return
        self._out.log(INFO, f"the state transfer to {joiner.member.name} broke: {reason}")
        joiner.breaks += joiner.donor.channel_id in self._members.by_channel
        self._start_over(joiner)
        if joiner.breaks >= MAX_BROKEN_TRANSFERS:
            reason = f"the state keeps failing to come: {reason}"
            self._dismiss(joiner.member, "out_of_step", reason)

    def _is_sound(self, donor: MemberRecord) -> bool:
        """Whether it may stay a donor, whatever the other members are like."""
        present = donor.channel_id in self._members.by_channel
        valid = donor.validity is Validity.VALID and not donor.suspect
        return present and valid and donor.presence in ("active", "left")

    def _may_dial(self, joiner: _Joiner, donor: MemberRecord) -> bool:
        """After one transfer has broken, the coordinator relays the next."""
        dialler, node = joiner.member.node, donor.node
        reachable = node.number not in dialler.paths or dialler.reaches(node)
        return bool(node.contact.address) and reachable and not joiner.breaks

    def _order(self, joiner: _Joiner, donor: MemberRecord, direct: bool, origin: Origin) -> None:
        dialler = joiner.member.node
        joiner.route = self._routes.issue_route(dialler, donor.node) if direct else None
        joiner.donor, joiner.origin = donor, origin
        joiner.transfer = next(self._routes.transfer_numbers)
        if not direct:
            self._out.add(OpenRelay(joiner.transfer, donor.channel_id, joiner.member.channel_id))
        order = m.SnapshotRequest(
            joiner.transfer, dialler.number if direct else None, joiner.inventory
        )
        self._out.send(donor.channel_id, order)

    def _donors_of(self, joiner: _Joiner) -> tuple[list[str], str]:
        """The names of its donor or of those who could be, and the words for them."""
        holders = self._members.having(Validity.VALID, Validity.UNVERIFIED)
        members = [joiner.donor] if joiner.donor else holders
        names = [member.name for member in members]
        hung = ", whose loop seems hung" if members and all(d.hung for d in members) else ""
        return names, " or ".join(names[:3]) + hung or "a peer that has vanished"

    def _announce(self, joiner: _Joiner, seconds: float) -> None:
        """Tell of the wait each time that it has doubled."""
        before = joiner.waited
        joiner.waited += seconds
        if notice_is_due(before, joiner.waited):
            _, whom = self._donors_of(joiner)
            text = f"{joiner.member.name} has waited {joiner.waited:.0f} s for the state of {whom}"
            self._out.log(INFO, text)
            warning = joiner.waited >= 4 * FIRST_NOTICE_SECONDS
            self._out.send(joiner.member.channel_id, m.Notice(text, warning))

    def _judge(self, joiner: _Joiner, lag: int, now: float) -> None:
        """A joiner that replays no faster than the run steps would never arrive."""
        latest = self._history.latest
        if joiner.window:
            began, latest_then, lag_then = joiner.window
            if now < began + self._config.heartbeat_timeout or latest < latest_then + _WINDOW_STEPS:
                return
            if lag >= lag_then:
                joiner.lagging = True
                text = f"is {lag} steps behind and not gaining; steps wait for it"
                self._out.log(WARNING, f"{joiner.member.name} {text}")
        joiner.window = (now, latest, lag)

    def _by_transfer(self, transfer: int) -> _Joiner | None:
        return next((joiner for joiner in self._unloaded() if joiner.transfer == transfer), None)

    def _unloaded(self) -> list[_Joiner]:
        return [joiner for joiner in self._joiners.values() if joiner.delivered_step is None]

    def _start_over(self, joiner: _Joiner) -> None:
        if joiner.donor:
            self._out.add(EndRelay(joiner.transfer))
            joiner.last_donor = joiner.donor
        joiner.donor = joiner.downloaded_step = joiner.delivered_step = joiner.window = None
        joiner.transfer, joiner.waited, joiner.lagging = 0, 0.0, False
