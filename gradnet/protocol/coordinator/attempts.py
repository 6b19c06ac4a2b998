"""Directs an attempt: tells each reducer and contributor its part, and takes their reports.

All reducers get the same orders and make the same reports, the coordinator's own too. Only the
blame differs. Trouble at a remote reducer costs no contribution: the attempt is made again without
that reducer. The coordinator is the last resort, so trouble there is the contributor's.
"""

import itertools
from collections import Counter
from dataclasses import dataclass
from logging import INFO, WARNING
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
from gradnet.protocol.coordinator.uploads import Uploads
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
from gradnet.tensors.stripes import Order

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
        contributors = tuple(peers)  # One object for all reducers, so that it is encoded once.
        uploads = Uploads(contributors, framing, shares, order)
        attempt = Attempt(at, number, now, *what, peers, by_node, remote, uploads, order, keepers)
        for share in shares:
            assignment = m.Assign(at, number, layout, share, contributors, rule, compression, order)
            if inline:
                self._out.add(ReduceInline(assignment, (*contributions.values(),)))
                return attempt
            self._out.send(_channel_of(attempt, share.node), assignment)
        headroom, oldest = step.headroom if step else 1.0, self._history.oldest
        reducers = [remote.get(number, self._coordinator) for number in by_node]
        one_machine = len({node.link_id for node in (*nodes, *reducers)}) == 1
        for node, factor in zip(nodes, rule.factors, strict=True):
            own = factor / rule.divisor * headroom, contributions[node.name].number
            keeping = node.name in keepers, oldest
            plan = m.Plan(
                at, number, layout, shares, compression, *own, order, *keeping, one_machine
            )
            self._out.send(node.channel_id, plan)
        return attempt

    def count_progress(
        self, attempt: Attempt, reducer: NodeRecord, news: m.UploadProgress, now: float
    ) -> NDArray[np.int64]:
        """Count the bytes in a reducer's report, and return the new ones. No clock runs."""
        new = attempt.uploads.progressed(reducer.number, news.received)
        self._counts["bytes_received"] += int(new.sum())
        if reducer.number == COORDINATOR:
            for peer in itertools.compress(attempt.peers.values(), new.tolist()):
                self._heard(peer, now)
        return new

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
                self._upload_complete(step, attempt, attempt.peers[number], now)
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
        if not for_returning and step.served == len(self._members):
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
        attempt.summing.pop(reducer.number, None)
        if not attempt.inline:
            own = reducer.number == COORDINATOR
            self._counts["bytes_received"] += attempt.uploads.all_complete(reducer.number)
            if own or not attempt.summing:
                pending = set() if own else step.having(Standing.UPLOADING)
                step.uploaded(attempt.contributions.keys() - pending, now)
        if len(attempt.outcomes) == len(attempt.shares):
            outcomes = [attempt.outcomes[node] for node in attempt.shares]
            norms = layer_norms(attempt.layout, (each.norms for each in outcomes))
            attempt.reduced = Total(sum(each.checksum for each in outcomes) % 2**64, norms)
            step.check_downloads()
            if attempt.rule.measured:
                measures = measures_of(each.measures for each in outcomes)
                entries = zip(attempt.contributions, measures, attempt.rule.factors, strict=True)
                attempt.measures = {name: measure for name, measure, factor in entries if factor}

    def _upload_complete(self, step: Step, attempt: Attempt, peer: NodeRecord, now: float) -> None:
        """The coordinator's reducer has all of one upload."""
        if new := attempt.uploads.one_complete(COORDINATOR, peer.number):
            self._counts["bytes_received"] += new
            self._heard(peer, now)
        step.run_clock(peer.name, 0.0, new)
        step.uploaded([peer.name], now)

    def _heard(self, peer: NodeRecord, now: float) -> None:
        """Bytes of its upload have come here. Its heartbeats may be queued behind them."""
        if member := self._members.by_channel.get(peer.channel_id):
            member.heard(now)

    def _find_stalls(
        self, step: Step, attempt: Attempt, reducer: NodeRecord, news: m.UploadProgress, now: float
    ) -> None:
        """Run the clock of each upload for which `reducer` waits, and act on any that is late."""
        new = self.count_progress(attempt, reducer, news, now)
        # The first report after an adoption reaches back into the backward pass.
        seconds = min(news.seconds, now - attempt.began_at) if attempt.order else news.seconds
        awaited = set(news.awaited)
        # One that broke is waiting for the next attempt, and so is not stalling.
        stalling = awaited.difference(peer.number for peer in step.broken)
        if reducer.number == COORDINATOR:
            attempt.awaited = {p.name for p in attempt.peers.values() if p.number in awaited}
            self._leave_out_stalled(step, attempt, stalling, seconds, new)
            return
        slowest, clock = attempt.uploads.run_clocks(reducer.number, stalling, seconds, new)
        if clock + _ROUNDING >= (limit := stall_timeout(self._config)):
            reason = f"an upload broke: it stalled for {limit:g} s"
            self._blame_path(step, attempt.peers[slowest], reducer.number, reason, now)

    def _leave_out_stalled(
        self, step: Step, attempt: Attempt, stalling: set[int], seconds: float, new: NDArray[Any]
    ) -> None:
        """Run the clocks at the coordinator's reducer. These are the peers' own for the step."""
        limit, overdue = self._config.timeout, set()
        moved = (new * attempt.uploads.scale(COORDINATOR)).tolist()
        for peer, nbytes in zip(attempt.peers.values(), moved, strict=True):
            stalls = peer.number in stalling
            clock = step.run_clock(peer.name, seconds if stalls else 0.0, nbytes)
            if stalls and clock + _ROUNDING >= limit:
                overdue.add(peer.name)
        for name in sorted(overdue & step.needed):
            if step.contribution_count > self._config.min_peers:
                step.leave_out(name, Standing.STALLED, f"its upload stalled for {limit:g} s")
                self.drop(step)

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
            step.upload_broke(peer, reason)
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
        broken = {peer.name: reason for peer, reason in step.broken.items()}
        if not broken:
            return
        others = step.needed & step.having(Standing.UPLOADING) - broken.keys()
        moment = min(1.0, self._config.timeout / 20)
        if any((step.peers[name].clock or 0.0) >= moment for name in others):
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


def _keepers(members: list[MemberRecord], nbytes: int, config: CoordinatorConfig) -> frozenset[str]:
    """Who keeps a result that the coordinator won't have: all, if that fits in `retain_bytes`.

    A larger one is retained for two steps only, and by two peers that are unlikely to die together.
    """
    if 2 * nbytes <= config.retain_bytes:
        return frozenset(member.name for member in members)
    oldest, *others = sorted(members, key=attrgetter("joined_at"))
    elsewhere = [each for each in others if each.node.link_id != oldest.node.link_id]
    return frozenset(member.name for member in (oldest, *(elsewhere or others)[:1]))
