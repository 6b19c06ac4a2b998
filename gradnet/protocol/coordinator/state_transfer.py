"""Peers on their way to the group's state: each asks, downloads a donor's snapshot, and replays.

Steps go on meanwhile. They are held only for a joiner that would otherwise never arrive.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from logging import INFO, WARNING

from gradnet.monitor.reports import JoinerWait
from gradnet.protocol import messages as m
from gradnet.protocol.actions import EndRelay, OpenRelay
from gradnet.protocol.coordinator.drift import Drift
from gradnet.protocol.coordinator.members import MemberRecord, Roster
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.step import Step
from gradnet.protocol.coordinator.steps import Steps
from gradnet.protocol.planning.routes import Routes
from gradnet.protocol.traffic import Route
from gradnet.settings.models import CoordinatorConfig
from gradnet.tensors.framing import framing_of

MAX_BREAKS = 5
"""A joiner gets an error once this many transfers from living donors have broken."""

_NOTICE_SECONDS = 2.0
_WINDOW_STEPS = 3  # Whether a joiner gains is judged over this many, and `heartbeat_timeout`.


@dataclass(slots=True)
class _Joiner:
    member: MemberRecord
    asked_at: float
    transfer: int = 0
    donor: MemberRecord | None = None
    origin: int | str | None = None
    """`Drift.origin` when the donor was chosen."""
    route: Route | None = None
    """To the donor, unless the coordinator relays the snapshot."""
    grace: float = 0.0
    """Seconds in which it will find out if that route fails. Its clock doesn't run in them."""
    last_donor: MemberRecord | None = None
    breaks: int = 0
    held: int | None = None
    """The last result that it has downloaded, once there is a snapshot."""
    handed: int | None = None
    """The last result that it was handed, once it has loaded the snapshot."""
    waited: float = 0.0
    """Seconds without a snapshot."""
    unserved: float = 0.0
    """Likewise, but not counted anew when the donor changes."""
    idle: float = 0.0
    held_up: float = 0.0
    """Seconds for which steps have waited for it."""
    window: tuple[float, int, int] | None = None
    """When it began, the latest step then, and how far the joiner was behind."""
    lagging: bool = False


class CoordinatorStateTransfer:
    def __init__(
        self,
        config: CoordinatorConfig,
        roster: Roster,
        steps: Steps,
        drift: Drift,
        mesh: Routes,
        out: Outbox,
        transfer_numbers: Iterator[int],
    ) -> None:
        self._config = config
        self._roster = roster
        self._steps = steps
        self._drift = drift
        self._mesh = mesh
        self._out = out
        self._numbers = transfer_numbers
        self._joiners: dict[str, _Joiner] = {}

    def __bool__(self) -> bool:
        return bool(self._joiners)

    def ask(self, member: MemberRecord, now: float) -> None:
        joiner = self._joiners.setdefault(member.name, _Joiner(member, now))
        self._start_over(joiner)

    def remove(self, name: str) -> None:
        """The peer has caught up, or gone."""
        if joiner := self._joiners.pop(name, None):
            self._start_over(joiner)

    def snapshot(self, donor: MemberRecord, snapshot: m.Snapshot) -> None:
        joiner = self._by_transfer(snapshot.transfer)
        if not joiner or joiner.donor is not donor or joiner.held is not None:
            return
        step = snapshot.position.step
        if not self._steps.history.oldest - 1 <= step <= self._steps.history.latest:
            self._start_over(joiner)  # The run has left it behind already.
            return
        joiner.held, joiner.idle, joiner.unserved = step, 0.0, 0.0
        joiner.grace = 2 * self._config.heartbeat_timeout if joiner.route else 0.0
        self._out.send(joiner.member.channel_id, replace(snapshot, route=joiner.route))
        what = f"the state of step {step} ({snapshot.nbytes} bytes)"
        how = ", directly" if joiner.route else ""
        self._out.log(INFO, f"{joiner.member.name} downloads {what} from {donor.name}{how}")

    def broke(self, member: MemberRecord, report: m.TransferBroke) -> MemberRecord | None:
        """Try another donor. Returns the joiner if it has had all its tries."""
        joiner = self._by_transfer(report.transfer)
        if not joiner or not joiner.donor or member not in (joiner.member, joiner.donor):
            return None
        self._out.log(INFO, f"the state transfer to {joiner.member.name} broke: {report.reason}")
        joiner.breaks += joiner.donor.channel_id in self._roster.by_channel
        self._start_over(joiner)
        return joiner.member if joiner.breaks >= MAX_BREAKS else None

    def following(self, member: MemberRecord, progress: m.Following) -> None:
        joiner = self._joiners.get(member.name)
        if not joiner or joiner.held is None:
            return
        joiner.held, joiner.idle = progress.held, 0.0
        if progress.handed is not None and joiner.handed is None:
            self._out.add(EndRelay(joiner.transfer))
            member.sync = "good"
            self._steps.working(member.name)
            self._steps.records.count(state_transfers=1)
        joiner.handed = progress.handed

    def recall_outdated(self) -> None:
        """The run starts from another state than their donors', who were lost meanwhile.

        They must hear so before any commit: having that, they would claim to hold the group's.
        """
        for joiner in list(self._joiners.values()):
            if joiner.donor and joiner.origin != self._drift.origin:
                member, awaited = joiner.member, joiner.member.state == "active"
                self.remove(member.name)
                self._drift.resync(member, m.Resync(), None)
                if awaited:
                    self._steps.expect(member)

    def downloading(self, name: str) -> None:
        if joiner := self._joiners.get(name):
            joiner.idle = 0.0

    def find_donors(self) -> None:
        """A donor is a peer that has handed in: it stands at a step boundary, and is waiting."""
        step, good = self._steps.open, self._roster.having("good")
        healthy = [member for member in good if member.state == "active"]
        healthy = [member for member in healthy if not member.suspect] or healthy
        load = Counter(j.donor.name for j in self._joiners.values() if j.donor and j.handed is None)
        for joiner in self._joiners.values():
            if joiner.held is None and joiner.donor and joiner.donor not in healthy:
                self._start_over(joiner)
            if joiner.donor or not step:
                continue
            others = [member for member in healthy if member is not joiner.last_donor] or healthy
            if ready := [member for member in others if member.name in step.contributions]:
                direct = [member for member in ready if self._may_dial(joiner, member)]
                donor = min(ready, key=lambda member: (load[member.name], member not in direct))
                load[donor.name] += 1
                self._order(joiner, donor, donor in direct)

    def without_snapshot(self) -> list[MemberRecord]:
        return [joiner.member for joiner in self._joiners.values() if joiner.held is None]

    def waited(self, seconds: float) -> list[MemberRecord]:
        """The joiners that have been without a snapshot for at least `seconds`."""
        return [
            j.member for j in self._joiners.values() if j.held is None and j.unserved >= seconds
        ]

    def owing_snapshot(self) -> list[MemberRecord]:
        return [j.donor for j in self._joiners.values() if j.donor and j.held is None]

    @property
    def loading(self) -> bool:
        """Whether some joiner has a snapshot on its way, and so may soon be a donor itself."""
        return any(j.held is not None and j.handed is None for j in self._joiners.values())

    def waits(self, now: float) -> list[JoinerWait]:
        """For whom each joiner waits that has yet to load a state."""
        waits = []
        for name, joiner in self._joiners.items():
            if joiner.handed is None:
                donors, whom = self._donors_of(joiner)
                verb = "waiting for" if joiner.held is None else "downloading"
                reason, seconds = f"{verb} the state of {whom}", now - joiner.asked_at
                waits.append(JoinerWait(name=name, peers=donors, reason=reason, seconds=seconds))
        return waits

    def holding(self, step: Step) -> list[str]:
        """The joiners for which `step` must wait. One that has stopped moving holds nothing."""
        history, layout = self._steps.history, step.layout if self._joiners else None
        nbytes = framing_of(layout, self._config.compression).nbytes if layout else 0
        return [
            name
            for name, joiner in self._joiners.items()
            if joiner.held is not None
            and joiner.idle < self._config.timeout
            and (joiner.lagging or history.would_drop(joiner.held + 1, nbytes))
        ]

    def tick(self, now: float, seconds: float, holding: list[str]) -> list[MemberRecord]:
        """Let `seconds` pass. Returns the joiners that have held the others for too long."""
        for name, joiner in self._joiners.items():
            joiner.idle += seconds
            if joiner.grace > 0 and joiner.held is not None and joiner.handed is None:
                joiner.grace -= seconds
                self._steps.working(name)
            joiner.held_up += seconds if name in holding else 0
            if joiner.held is None:
                joiner.unserved += seconds
                self._announce(joiner, seconds)
            elif joiner.handed is not None and not joiner.lagging:
                self._judge(joiner, self._steps.history.latest - joiner.handed, now)
        limit = self._config.catch_up_timeout
        return [joiner.member for joiner in self._joiners.values() if joiner.held_up >= limit]

    def _may_dial(self, joiner: _Joiner, donor: MemberRecord) -> bool:
        """After one transfer has broken, the coordinator relays the next."""
        caller, node = (
            self._mesh.by_channel[joiner.member.channel_id],
            self._mesh.by_channel[donor.channel_id],
        )
        untried = node.number not in caller.paths
        return (
            bool(node.contact.address) and not joiner.breaks and (untried or caller.reaches(node))
        )

    def _order(self, joiner: _Joiner, donor: MemberRecord, direct: bool) -> None:
        caller, node = (
            self._mesh.by_channel[joiner.member.channel_id],
            self._mesh.by_channel[donor.channel_id],
        )
        joiner.donor, joiner.route = donor, self._mesh.route(caller, node) if direct else None
        joiner.transfer, joiner.origin = next(self._numbers), self._drift.origin
        if not direct:
            self._out.add(OpenRelay(joiner.transfer, donor.channel_id, joiner.member.channel_id))
        self._out.send(
            donor.channel_id, m.Donate(joiner.transfer, caller.number if direct else None)
        )

    def _donors_of(self, joiner: _Joiner) -> tuple[list[str], str]:
        """The names of its donor or of those who could be, and the words for them."""
        members = [joiner.donor] if joiner.donor else self._roster.having("good", "unverified")
        names = [member.name for member in members]
        hung = (
            ", whose loop seems hung" if members and all(member.hung for member in members) else ""
        )
        return names, " or ".join(names[:3]) + hung or "a peer that has vanished"

    def _announce(self, joiner: _Joiner, seconds: float) -> None:
        before, joiner.waited = joiner.waited, joiner.waited + seconds
        if (
            int(joiner.waited / _NOTICE_SECONDS).bit_length()
            > int(before / _NOTICE_SECONDS).bit_length()
        ):
            _, whom = self._donors_of(joiner)
            text = f"{joiner.member.name} has waited {joiner.waited:.0f} s for the state of {whom}"
            self._out.log(INFO, text)
            self._out.send(
                joiner.member.channel_id, m.Notice(text, joiner.waited >= 4 * _NOTICE_SECONDS)
            )

    def _judge(self, joiner: _Joiner, lag: int, now: float) -> None:
        latest = self._steps.history.latest
        if joiner.window:
            began, latest_then, lag_then = joiner.window
            if now < began + self._config.heartbeat_timeout or latest < latest_then + _WINDOW_STEPS:
                return
            if lag >= lag_then:
                joiner.lagging = True
                text = (
                    f"{joiner.member.name} is {lag} steps behind and not gaining; steps wait for it"
                )
                self._out.log(WARNING, text)
        joiner.window = (now, latest, lag)

    def _by_transfer(self, transfer: int) -> _Joiner | None:
        unloaded = (joiner for joiner in self._joiners.values() if joiner.handed is None)
        return next((joiner for joiner in unloaded if joiner.transfer == transfer), None)

    def _start_over(self, joiner: _Joiner) -> None:
        if joiner.donor:
            self._out.add(EndRelay(joiner.transfer))
            joiner.last_donor = joiner.donor
        joiner.donor = joiner.held = joiner.handed = joiner.window = None
        joiner.transfer, joiner.waited, joiner.lagging = 0, 0.0, False
