"""Directing an attempt: who is told what, and what becomes of it when a reducer or a path fails.

Trouble with any reducer but the coordinator costs nobody's contribution. The attempt is dropped,
and the next plan does without that reducer.
"""

from logging import INFO

from gradnet.protocol import events
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Collect, EndAttempt, Reduce
from gradnet.protocol.coordinator.attempt import Attempt
from gradnet.protocol.coordinator.members import Roster
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.step import Step
from gradnet.protocol.planning.nodes import NodeRecord
from gradnet.protocol.planning.planner import Planner
from gradnet.protocol.timing import stall_timeout
from gradnet.protocol.traffic import COORDINATOR, Share
from gradnet.settings.models import CoordinatorConfig, is_wary
from gradnet.tensors.framing import EXACT, framing_of
from gradnet.tensors.layout import Layout
from gradnet.tensors.rules import Rule

MAX_REDUCER_FAILURES = 3
"""Once so many of a step's attempts have failed at other reducers, the coordinator does it all."""


class Attempts:
    def __init__(
        self, config: CoordinatorConfig, roster: Roster, planner: Planner, out: Outbox
    ) -> None:
        self._config = config
        self._roster = roster
        self._planner = planner
        planner.peers_reduce = not is_wary(config)
        self._mesh = planner.mesh
        self._out = out

    def begin(
        self,
        step: Step,
        contributions: dict[str, m.Contribute],
        layout: Layout,
        rule: Rule,
        awaited: bool,
        now: float,
    ) -> None:
        """Unless a survey comes first. An `awaited` result is needed by peers that have gone."""
        compression = self._config.compression if layout.nbytes else EXACT
        framing = framing_of(layout, compression)
        carried = all(c.data is not None or not c.layout.nbytes for c in contributions.values())
        inline = carried and compression == EXACT and layout.nbytes <= m.INLINE_BYTES
        shares: tuple[Share, ...] | None = (Share(COORDINATOR, 0, len(framing.blocks)),)
        peers = []
        if not inline:
            peers = [
                self._mesh.by_channel[self._roster.members[name].channel_id]
                for name in contributions
            ]
            collected = awaited or len(self._roster) > len(peers)
            shares = self._planner.plan(
                peers, framing, collected, step.reducer_failures >= MAX_REDUCER_FAILURES, now
            )
        if not shares:
            return
        step.attempts += 1
        attempt = Attempt(
            step.attempts, now, layout, compression, contributions, inline, shares, rule
        )
        step.attempt, key = attempt, (step.number, step.attempts, layout)
        attempt.peers = {str(peer.number): peer for peer in peers}
        attempt.downloading = {peer.name for peer in peers}
        for share in shares:
            if share.node == COORDINATOR:
                attempt.uploading = set(attempt.downloading)
                self._out.add(Reduce(*key, contributions, rule, inline, share, compression))
            else:
                node = attempt.reducers[share.node] = self._mesh.listeners[share.node]
                self._out.send(
                    node.channel_id, m.Assign(*key, share, (*attempt.peers,), rule, compression)
                )
        for peer, factor in zip(peers, rule.factors, strict=False):
            step.parts[peer.name].status, step.parts[peer.name].received_after = "sending", None
            coefficient = factor / rule.divisor * step.headroom
            self._out.send(peer.channel_id, m.Plan(*key, shares, compression, coefficient))

    def collect(self, step: Step, awaited: bool) -> None:
        """Have the coordinator get the whole result, if some peer will have to fetch it there."""
        attempt = step.attempt
        if not attempt or not attempt.reducers:
            return
        if attempt.uncollected is not None:
            if attempt.reduced and attempt.collected_checksum not in (
                None,
                attempt.reduced.checksum,
            ):
                self._out.log(INFO, f"step {step.number}: a share was damaged on the way")
                self.retry_without_reducer(step)
            return
        if not awaited and attempt.downloading.union(
            attempt.delivered if attempt.reduced else attempt.checksums
        ).issuperset(self._roster.members):
            return
        attempt.uncollected = set(attempt.reducers)
        links = {share: attempt.reducers.get(share.node) for share in attempt.shares}
        self._out.add(
            Collect(
                step.number,
                attempt.number,
                framing_of(attempt.layout, attempt.compression),
                {node.channel_id if node else None: share for share, node in links.items()},
            )
        )
        for node in attempt.reducers.values():
            self._out.send(node.channel_id, m.UploadShare(step.number, attempt.number))

    def collecting(
        self, step: Step, attempt: Attempt, event: events.Collecting, now: float
    ) -> None:
        attempt.collecting_for = 0.0
        if event.failure:
            self.fail(step, self._mesh.coordinator, event.node, event.failure, now)
        elif event.done and attempt.uncollected:
            attempt.uncollected.discard(event.node)

    def check_collection(self, step: Step, seconds: float, now: float) -> None:
        if (attempt := step.attempt) and attempt.reduced and attempt.uncollected:
            attempt.collecting_for += seconds
            if attempt.collecting_for >= (limit := stall_timeout(self._config)):
                reason = f"its share didn't reach the coordinator for {limit:g} s"
                self.fail(step, self._mesh.coordinator, min(attempt.uncollected), reason, now)

    def fail(self, step: Step, caller: NodeRecord, reducer: int, reason: str, now: float) -> None:
        """The path from `caller` to a reducer of the attempt is at fault."""
        if step.attempt and (node := step.attempt.reducers.get(reducer)):
            self._out.log(INFO, f"step {step.number}: the share of {node.name} failed: {reason}")
            self._mesh.fail(caller, reducer, reason, now)
            self.retry_without_reducer(step)

    def retry_without_reducer(self, step: Step) -> None:
        step.reducer_failures += 1
        self.drop(step)

    def drop(self, step: Step) -> None:
        """End the attempt, committed or not."""
        if attempt := step.attempt:
            step.attempt = None
            self._out.add(EndAttempt())
            if attempt.reducers and attempt.reduced:  # One of them may have held up the downloads.
                for name in attempt.contributions:
                    step.reset_clock(name)
            for node in attempt.reducers.values():
                if node.channel_id in self._mesh.by_channel:
                    self._out.send(node.channel_id, m.Unassign())
