"""Directs an attempt: tells each reducer and contributor its part, and takes their reports.

All reducers get the same orders and make the same reports, the coordinator's own too. Only the
blame differs. Trouble at a remote reducer costs no contribution: the attempt is made again without
that reducer. The coordinator is the last resort, so trouble there is the contributor's.
"""

from collections import Counter
from dataclasses import dataclass
from logging import INFO, WARNING
from operator import attrgetter
from typing import Any

from gradnet.protocol import messages as m
from gradnet.protocol.actions import (
    OWN_REDUCER,
    Collect,
    Collected,
    Collecting,
    Outbox,
    ReduceInline,
)
from gradnet.protocol.coordinator.attempt import Attempt, Total
from gradnet.protocol.coordinator.members import MemberRecord, Membership
from gradnet.protocol.coordinator.outcome import fits_once_clipped
from gradnet.protocol.coordinator.step import Standing, Step
from gradnet.protocol.fields import COORDINATOR, Share
from gradnet.protocol.history import History
from gradnet.protocol.planning.planner import Planner
from gradnet.protocol.planning.routes import NodeRecord
from gradnet.settings.models import CoordinatorConfig
from gradnet.settings.timing import stall_timeout
from gradnet.tensors.framing import EXACT, framing_of
from gradnet.tensors.layout import Layout
from gradnet.tensors.norms import layer_norms, measures_of
from gradnet.tensors.rules import Rule
from gradnet.tensors.stripes import Order, ShareFraming

MAX_REDUCER_FAILURES = 3
"""Once this many attempts of a step fail at remote reducers, the coordinator does it all."""
MAX_BROKEN_UPLOADS = 3
"""A peer whose upload breaks this often in one step gets an error instead of another attempt."""
_ROUNDING = 1e-9  # Five fifths of a timeout may add up to a little less than the timeout.

Report = m.FromReducer | m.Downloaded | m.Interrupted | Collecting | Collected


@dataclass(eq=False)
class Attempts:
    """Begins, watches and drops the attempts of a run's open step."""

    _config: CoordinatorConfig
    _members: Membership
    _history: History
    _planner: Planner
    _counts: Counter[str]
    _out: Outbox
    _last: tuple[int, int] = (0, 0)  # The step and number of the last attempt, early or not.

    @property
    def _coordinator(self) -> NodeRecord:
        return self._planner.routes.coordinator

    def begin(
        self,
        step: Step,
        contributions: dict[str, m.Contribute],
        layout: Layout,
        rule: Rule,
        for_returning: bool,
        now: float,
    ) -> None:
        """Begin an attempt at a step that has closed, unless the planner must wait for probes."""
        if attempt := self.launch(contributions, layout, rule, for_returning, now, step=step):
            step.begin_attempt(attempt)

    def adopt(
        self, step: Step, attempt: Attempt, contributions: dict[str, m.Contribute], now: float
    ) -> None:
        """Make an early attempt the step's own. Its time so far was the backward pass's."""
        attempt.contributions, attempt.began_at = contributions, now
        step.begin_attempt(attempt)

    def launch(
        self,
        contributions: dict[str, m.Contribute],
        layout: Layout,
        rule: Rule,
        for_returning: bool,
        now: float,
        order: Order = (),
        step: Step | None = None,
    ) -> Attempt | None:
        """Tell each node its part. An early attempt has an `order`, and any other its `step`.

        Returns `None` if the planner must wait for probes. `for_returning` is as in `collect`.
        """
        compression = self._config.compression if layout.nbytes else EXACT
        framing = framing_of(layout, compression)
        carried = all(c.data is not None or not c.layout.nbytes for c in contributions.values())
        inline = carried and compression == EXACT and layout.nbytes <= m.INLINE_BYTES
        members = [self._members.by_name[name] for name in contributions]
        nodes = [member.node for member in members]
        shares: tuple[Share, ...] | None = (Share(COORDINATOR, 0, len(framing.blocks)),)
        if not inline:
            collected = for_returning or len(self._members) > len(nodes)
            coordinator_alone = bool(step and step.reducer_failures >= MAX_REDUCER_FAILURES)
            shares = self._planner.plan(nodes, framing, collected, coordinator_alone, now)
        if not shares:
            return None
        at, (last_step, last_number) = self._history.latest + 1, self._last
        self._last = _, number = at, last_number + 1 if last_step == at else 1
        peers, by_node = {node.number: node for node in nodes}, {s.node: s for s in shares}
        remote = {
            node: self._planner.routes.listeners[node] for node in by_node if node != COORDINATOR
        }
        keepers = _keepers(members, framing.nbytes, self._config) if remote else frozenset[str]()
        what = layout, compression, contributions, inline, rule
        attempt = Attempt(at, number, now, *what, peers, by_node, remote, order, keepers)
        for share in shares:
            assignment = m.Assign(at, number, layout, share, (*peers,), rule, compression, order)
            if inline:
                self._out.add(ReduceInline(assignment, (*contributions.values(),)))
                return attempt
            self._out.send(_channel_of(attempt, share.node), assignment)
        headroom, oldest = step.headroom if step else 1.0, self._history.oldest
        for node, factor in zip(nodes, rule.factors, strict=True):
            own = factor / rule.divisor * headroom, contributions[node.name].number
            plan = m.Plan(
                at, number, layout, shares, compression, *own, order, node.name in keepers, oldest
            )
            self._out.send(node.channel_id, plan)
        return attempt

    def count_progress(
        self, attempt: Attempt, reducer: NodeRecord, news: m.UploadProgress, now: float
    ) -> None:
        """Count an early attempt's bytes, which are also signs of life. No clock runs."""
        if reducer.number in attempt.shares:
            size = _size(attempt, reducer)
            for number, nbytes in zip(attempt.peers, news.received, strict=False):
                self._count_bytes(attempt, reducer, number, min(nbytes, size), now)

    def report(
        self, step: Step, node: NodeRecord, report: Report, payload: Any, now: float
    ) -> None:
        """Take what `node` says of an attempt. A report on one that has ended is ignored."""
        attempt = step.attempt
        if not attempt or (report.step, report.attempt) != (step.number, attempt.number):
            return
        owes_share = node.number in attempt.shares and node.number not in attempt.outcomes
        match report:
            case m.ShareReduced(measures=measures) if owes_share:
                if len(measures) != (len(attempt.peers) if attempt.rule.measured else 0):
                    reason = "it didn't measure the contributions"
                    self._blame_path(step, self._coordinator, node.number, reason, now)
                    return
                attempt.outcomes[node.number] = report
                if not attempt.remote:
                    attempt.payload = payload
                self._reduced(step, attempt, node, now)
            case m.Downloaded(checksum=checksum):
                step.download_ended(node.name, checksum)
            case m.UploadComplete(contributor=number) if owes_share and node.number == COORDINATOR:
                new = self._count_bytes(attempt, node, number, _size(attempt, node), now)
                step.run_clock(attempt.peers[number].name, COORDINATOR, 0.0, new)
                step.uploaded([attempt.peers[number].name], now)
            case m.UploadProgress() if owes_share:
                self._find_stalls(step, attempt, node, report, now)
            case m.ShareFailed() if node.number in (*attempt.shares, COORDINATOR):
                self._share_failed(step, attempt, node, report, now)
            case m.Interrupted(reason=reason, node=reducer) if node.number in attempt.peers:
                self._stream_broke(step, node, reducer, reason, now)
            case Collecting(node=reducer, failure=str(reason)):
                self._blame_path(step, node, reducer, reason, now)
            case Collecting(node=reducer, done=done):
                attempt.collection_clock = 0.0
                if done:
                    attempt.uncollected.discard(reducer)
            case Collected(checksum=checksum):
                attempt.payload, attempt.collected_checksum = payload, checksum

    def collect(self, step: Step, for_returning: bool) -> None:
        """Have the coordinator get the whole result, if some peer will have to fetch it there.

        `for_returning` says that peers which have vanished may return for it.
        """
        if not (attempt := step.attempt) or not attempt.remote:
            return
        if attempt.collecting:
            total = attempt.reduced
            if total and attempt.collected_checksum not in (None, total.checksum):
                self._out.log(INFO, f"step {step.number}: a share was damaged on the way")
                self.drop(step, reducer_failed=True)
            return
        receiving = step.having(Standing.UPLOADING) | step.having(Standing.DOWNLOADING)
        if not for_returning and (receiving | step.holders).issuperset(self._members.by_name):
            return
        attempt.collecting, attempt.uncollected = True, set(attempt.remote)
        shares = {_channel_of(attempt, node): share for node, share in attempt.shares.items()}
        framing = framing_of(attempt.layout, attempt.compression)
        self._out.add(Collect(step.number, attempt.number, framing, shares, attempt.order))
        for node in attempt.remote.values():
            self._out.send(node.channel_id, m.UploadShare(step.number, attempt.number))

    def download_stalled(self, step: Step, name: str) -> None:
        """Commit without waiting for it. Its contribution counts, since that is all in."""
        step.download_ended(name)
        self._out.log(WARNING, f"step {step.number}: the download of {name} has stalled")
        if not (step.attempt and step.attempt.remote):  # Else a reducer may be to blame.
            self._members.leave_behind(self._members.by_name[name], step.number)

    def tick(self, step: Step, seconds: float, now: float) -> None:
        self._retry_if_broken(step)
        if (attempt := step.attempt) and attempt.reduced and attempt.uncollected:
            limit, coordinator = stall_timeout(self._config), self._coordinator
            attempt.collection_clock += seconds
            if attempt.collection_clock >= limit:
                reason = f"its share didn't reach the coordinator for {limit:g} s"
                self._blame_path(step, coordinator, min(attempt.uncollected), reason, now)

    def drop(self, step: Step, reducer_failed: bool = False) -> None:
        """Give up the attempt. The step can then close again, with what is left."""
        if step.attempt:
            self.release(step.attempt)
            step.drop_attempt(reducer_failed)

    def release(self, attempt: Attempt) -> None:
        """Tell the reducers that the attempt was committed or dropped."""
        order = m.Unassign(attempt.step, attempt.number)
        if not attempt.inline:
            self._out.send(OWN_REDUCER, order)  # Without a share, it may be collecting.
        for node in attempt.remote.values():
            if node.channel_id in self._planner.routes.by_channel:
                self._out.send(node.channel_id, order)

    def _reduced(self, step: Step, attempt: Attempt, reducer: NodeRecord, now: float) -> None:
        """One share is reduced, so all uploads to it are in. The last share completes the sum."""
        if not attempt.inline:
            size, own = _size(attempt, reducer), reducer.number == COORDINATOR
            counted = sum(attempt.received.get((reducer.number, n), 0) for n in attempt.peers)
            self._counts["bytes_received"] += size * len(attempt.peers) - counted
            if own or not attempt.summing:
                pending = set() if own else step.having(Standing.UPLOADING)
                step.uploaded(attempt.contributions.keys() - pending, now)
        if len(attempt.outcomes) == len(attempt.shares):
            outcomes = [attempt.outcomes[node] for node in attempt.shares]
            norms = layer_norms(attempt.layout, (each.norms for each in outcomes))
            attempt.reduced = Total(sum(each.checksum for each in outcomes) % 2**64, norms)
            if attempt.rule.measured:
                measures = measures_of(each.measures for each in outcomes)
                entries = zip(attempt.contributions, measures, attempt.rule.factors, strict=True)
                attempt.measures = {name: measure for name, measure, factor in entries if factor}

    def _count_bytes(
        self, attempt: Attempt, reducer: NodeRecord, contributor: int, nbytes: int, now: float
    ) -> int:
        """Take the length of an upload so far. Returns how many of its bytes are new."""
        before = attempt.received.get((reducer.number, contributor), 0)
        new = max(0, nbytes - before)
        attempt.received[reducer.number, contributor] = before + new
        self._counts["bytes_received"] += new
        member = self._members.by_channel.get(attempt.peers[contributor].channel_id)
        if new and member and reducer.number == COORDINATOR:
            member.heard(now)  # Its heartbeats may be queued behind these bytes.
        return new

    def _find_stalls(
        self, step: Step, attempt: Attempt, reducer: NodeRecord, news: m.UploadProgress, now: float
    ) -> None:
        """Run the clock of each upload for which `reducer` waits, and act on any that is late."""
        own, size, awaited = reducer.number == COORDINATOR, _size(attempt, reducer), {*news.awaited}
        limit = self._config.timeout if own else stall_timeout(self._config)
        # A peer sends the same fraction of each share in a second. So a share's bytes are scaled
        # up to the whole gradient before they are held against `MIN_RATE`.
        scale = framing_of(attempt.layout, attempt.compression).nbytes / (size or 1)
        overdue: dict[NodeRecord, float] = {}
        for peer, nbytes in zip(attempt.peers.values(), news.received, strict=False):
            new = self._count_bytes(attempt, reducer, peer.number, min(nbytes, size), now)
            # One that broke is waiting for the next attempt, and so is not stalling.
            stalls = peer.number in awaited and not step.peers[peer.name].broken
            seconds = news.seconds if stalls else 0.0
            clock = step.run_clock(peer.name, reducer.number, seconds, new * scale)
            if stalls and clock + _ROUNDING >= limit:
                overdue[peer] = clock
        if own:
            attempt.awaited = {p.name for p in attempt.peers.values() if p.number in awaited}
            for name in sorted({peer.name for peer in overdue} & step.needed):
                if step.contribution_count > self._config.min_peers:
                    step.leave_out(name, Standing.STALLED, f"its upload stalled for {limit:g} s")
                    self.drop(step)
        elif overdue:
            reason = f"an upload broke: it stalled for {limit:g} s"
            slowest = max(overdue, key=overdue.__getitem__)
            self._blame_path(step, slowest, reducer.number, reason, now)

    def _share_failed(
        self, step: Step, attempt: Attempt, reducer: NodeRecord, report: m.ShareFailed, now: float
    ) -> None:
        peers = [attempt.peers[n] for n in report.contributors if n in attempt.peers]
        own = reducer.number == COORDINATOR
        if report.reason is m.NON_FINITE:
            self._non_finite(step, attempt, [peer.name for peer in peers])
        elif peers:
            reason = report.reason if own else f"an upload broke: {report.reason}"
            self._stream_broke(step, peers[0], reducer.number, reason, now)
        elif not own:
            self._blame_path(step, self._coordinator, reducer.number, report.reason, now)
        else:  # The coordinator's only trouble of its own is a lack of memory.
            self.drop(step)
            reason = f"the reducer has no memory for a result of {attempt.layout.nbytes} bytes"
            for name in sorted(attempt.contributions.keys() & step.contributions.keys()):
                step.refuse(name, "transfer", reason)

    def _stream_broke(
        self, step: Step, peer: NodeRecord, reducer: int, reason: str, now: float
    ) -> None:
        if reducer != COORDINATOR:
            self._blame_path(step, peer, reducer, reason, now)
        elif peer.name in step.having(Standing.UPLOADING):
            step.upload_broke(peer.name, reason)
            self._retry_if_broken(step)
        else:
            step.download_ended(peer.name)

    def _blame_path(
        self, step: Step, dialler: NodeRecord, reducer: int, reason: str, now: float
    ) -> None:
        """Try again without the path from `dialler` to that remote reducer."""
        if step.attempt and (node := step.attempt.remote.get(reducer)):
            self._out.log(INFO, f"step {step.number}: the share of {node.name} failed: {reason}")
            self._planner.routes.fail(dialler, reducer, reason, now)
            self.drop(step, reducer_failed=True)

    def _retry_if_broken(self, step: Step) -> None:
        """Try again for broken uploads to the coordinator, but not while another upload stalls.

        A stall leaves the other streams idle, and a proxy that cuts those would cut them again.
        """
        broken = {name: peer.broken for name, peer in step.peers.items() if peer.broken}
        if not broken:
            return
        others = step.needed & step.having(Standing.UPLOADING) - broken.keys()
        moment = min(1.0, self._config.timeout / 20)
        if any(step.peers[name].clocks.get(COORDINATOR, 0.0) >= moment for name in others):
            return
        self.drop(step)
        for name in sorted(broken.keys() & step.contributions.keys()):
            self._out.log(INFO, f"step {step.number}: the upload of {name} broke: {broken[name]}")
            if step.count_break(name) >= MAX_BROKEN_UPLOADS:
                step.refuse(name, "transfer", f"its upload keeps breaking: {broken[name]}")

    def _non_finite(self, step: Step, attempt: Attempt, names: list[str]) -> None:
        """Leave out `names`. With none, it is the sum itself that overflows."""
        self.drop(step)
        reason = "its gradient holds NaN or infinity"
        if not names:
            if step.headroom == 1 and fits_once_clipped(self._config, attempt):
                step.set_headroom(2.0 ** len(attempt.contributions).bit_length())
                return
            names, reason = list(attempt.contributions), "the sum overflows the gradients' dtype"
        for name in names:
            if name in step.contributions:
                self._members.by_name[name].suspect_state()
                step.leave_out(name, Standing.NON_FINITE, reason)


def _channel_of(attempt: Attempt, reducer: int) -> str:
    return OWN_REDUCER if reducer == COORDINATOR else attempt.remote[reducer].channel_id


def _size(attempt: Attempt, reducer: NodeRecord) -> int:
    """The bytes of one upload to `reducer`."""
    framing = framing_of(attempt.layout, attempt.compression)
    return ShareFraming(framing, attempt.shares[reducer.number].blocks, attempt.order).nbytes


def _keepers(members: list[MemberRecord], nbytes: int, config: CoordinatorConfig) -> frozenset[str]:
    """Who keeps a result that the coordinator won't have: all, if that fits in `retain_bytes`.

    A larger one is retained for two steps only, and by two peers that are unlikely to die together.
    """
    if 2 * nbytes <= config.retain_bytes:
        return frozenset(member.name for member in members)
    oldest, *others = sorted(members, key=attrgetter("joined_at"))
    elsewhere = [each for each in others if each.node.link_id != oldest.node.link_id]
    return frozenset(member.name for member in (oldest, *(elsewhere or others)[:1]))
