"""The promises, checked as events happen against what the simulation itself knows to be true."""

from collections import Counter

from gradnet.errors import DisconnectedError, OtherJobError, OutOfStepError, ProtocolError
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Log, RecordStep, ReduceInline, Send
from gradnet.protocol.coordinator.waits import wait_of
from gradnet.protocol.lineage import up_to
from tests.simulation.batches import Batch, Checkpoint, numbers_in, places_in
from tests.simulation.chain import Chain, Link
from tests.simulation.sharing import Sharing
from tests.simulation.stranger import Stranger, check_welcome, passes


class Checks:
    def __init__(self, world):
        self.batches = {}
        self.chain = Chain()
        self.seen = Counter()
        """The situations that came up, to show that the seeds reach them."""
        self.sharing = Sharing(world, self)
        self.last_included = {}
        """By peer, its last batch that a step took, even if it was empty."""
        self.checkpoints = []
        self.non_finite_places = set()
        self.echoing = set()
        self.namesakes = set()
        self.strangers_ran = False
        self.drifted_at = self.calm_since = None
        self._world = world
        self._clock = world.clock
        self._stands_at = {}  # By peer.
        self._joined_at = {}  # By peer, the latest step then.
        self._steps = {}  # By run id and step, the digest last committed.
        self._losses = 0  # How often a coordinator died and left less than a whole journal.
        self._deaths = 0
        self._repaired_at = 0.0
        self._excused = set()  # (peer, step): it was told that the step goes on without it.

    # Faults

    def coordinator_died(self, lost):
        self._deaths += 1
        self.seen.update(("coordinator dies", peer.phase) for peer in self._world.living)
        self._world.disturb(0.0)
        self._losses += lost != 0
        self.seen["journal", {0: "whole", None: "none"}.get(lost, "short")] += 1

    def all_hindered(self, seconds):
        for peer in self._world.living:
            peer.hinder(seconds)

    # At a peer

    def peer_joined(self, peer):
        self._stands_at[peer] = peer.member.position
        self._joined_at[peer] = peer.member.results.latest

    def new_batch(self, peer, weight, leases, finite, began_at):
        number, position = len(self.batches) + 1, self._stands_at[peer]
        batch = Batch(number, peer, position, peer.model, weight, leases, finite, began_at)
        self.batches[number] = batch
        self.non_finite_places.update(() if finite else places_in(leases))
        return batch

    def result_handed(self, peer, delivery, included):
        commit, (step, digest, _) = delivery.commit, self._stands_at[peer]
        assert (commit.step, commit.previous) == (step + 1, digest), "in order, once"
        link = self.chain.links[commit.digest]
        assert delivery.payload == link.delivery.payload, "one answer"
        assert peer.member.position == link.delivery.commit.position, "one position in the data"
        own = any(batch.peer is peer for batch in link.batches)
        assert commit.skipped or included == own, "`included` tells the truth"
        self._moved(peer, commit.position)

    def state_loaded(self, peer, position):
        self.seen["state loaded"] += 1
        self._moved(peer, position)

    def peer_failed(self, peer, error):
        self.seen[type(error).__name__] += 1
        if isinstance(error, ProtocolError):
            assert peer in self.echoing, f"in turn: {error}"
            return
        if self.strangers_ran and (isinstance(error, OtherJobError) or "discard" in str(error)):
            return  # A stranger found the coordinator idle, and had it for a moment.
        assert isinstance(error, OutOfStepError | DisconnectedError), f"a clear error: {error!r}"
        self.sharing.peer_failed(peer, error)
        if peer.name in self.namesakes or peer.hindered_until >= 0:
            return
        # Only the coordinator's memory had the bytes of a large result that it took no part in.
        if not peer.model and self._world.streamed and self._losses:
            return
        if peer.member and peer.member.state_transfer.needed:
            if not self._world.harmless:
                return  # All that held the state may be gone.
            if self._world.streamed and self._losses and not all(self._world.stateful):
                return  # Or the last result is only with peers that have none to give.
        if "has ended" in str(error) and self._losses and not self._world.harmless:
            return  # The coordinator has restored the run before, or newcomers have got further.
        bound = peer.member and peer.member.hello().bound
        if ("lies ahead" in str(error) or self.strangers_ran) and self._losses and not bound:
            return  # A run that had made no step yet is lost to a stateless newcomer or a stranger.
        founder = self._world.harmless and peer in self._world.peers[: self._world.size]
        settled = peer in self.last_included or founder
        assert not settled or self._losses > 1, f"a healthy peer stays: {peer} {error}"

    def _moved(self, peer, position):
        self._stands_at[peer] = position
        if peer.model:
            lineage = up_to(peer.member.welcome.lineage, position.step)
            self.checkpoints.append(
                Checkpoint(peer.model._replace(rounding=0.0), position, lineage)
            )

    # At the coordinator

    def coordinator_decided(self, coordinator, actions):
        """Called before the actions are carried out."""
        run = coordinator.machine.run
        for action in actions:
            match action:
                case Send(_, m.Heartbeat()):
                    pass
                case Send("", m.Unassign()):
                    pass
                case Send(link, message) if link:
                    self.sharing.told(run, link, message)
                    self._check_belonging(run, coordinator.peers[link], message)
                    self._told(coordinator.peers[link], message)
                case ReduceInline() | Send():
                    handed_in = len(run.steps.open.contributions)
                    assert handed_in >= run.config.min_peers, "no step closes below min_peers"
                case RecordStep(delivery) if run.steps.last:
                    self._committed(run, self.sharing.committed(run, delivery.commit), actions)
                    self._note_turnout(coordinator, run.steps.last)
                case Log(_, text):
                    self.seen["rebuilt"] += "rebuilt" in text

    def coordinator_rests(self, run):
        if not ((run.steps.open or run.leases.withholding) and run.members):
            return
        wait = wait_of(run, self._clock.now)
        assert wait, "no silent wait"
        if not run.grace.recovering:
            for_joiners = not run.started or len(run.members) < run.config.min_peers
            assert for_joiners or wait[0], "no silent wait: it says for whom"
            present = {node.name for node in run.planner.routes.by_channel.values()}
            assert present.issuperset(wait[0]), "no wait for the departed"

    def check_statistics(self, run):
        stats = self._world.coordinator.monitor.stats(0, [], self._clock.now)
        parts = stats.completed_steps + stats.pending_steps + stats.failed_steps
        assert stats.total_steps == parts, "statistics add up"
        assert not (self._world.harmless and stats.lost_peers), "the coordinator blames nobody"
        self.seen[stats.state] += 1

    def _check_belonging(self, run, peer, message):
        if not hasattr(peer, "hello") or getattr(peer, "member", None):
            return
        match message:
            case m.Welcome():
                self.strangers_ran |= isinstance(peer, Stranger)
                check_welcome(self.chain, peer, message)
            case m.Dismissed("out_of_step", reason) if "would discard" in reason:
                self.seen["checkpoint refused"] += 1
                passed = passes(self.chain, run.steps.history.digest, peer.hello)
                assert not passed, "a checkpoint that the run went through is let in"

    def _told(self, peer, message):
        match message:
            case m.Refused(step, code):
                assert code != "protocol" or peer in self.echoing, "it hands in once for a step"
                self.seen[f"refused: {code}"] += 1
                self._excused.add((peer, step))
            case m.Dismissed(code):
                self.seen[f"dismissed: {code}"] += 1
            case m.Resync(True):
                assert self.drifted_at, "no repair without drift"
                self.seen["repaired"] += 1
                self._repaired_at = self._clock.now
                peer.hinder(0.1)
            case m.Resync() | m.Welcome(needs_state=True) if (
                self._losses and not self._world.harmless
            ):
                peer.hinder()  # A founder, compared anew with whoever found the coordinator first.
            case m.Notice(text, unusable=step) if "its leases" in text:
                # A second Lent may be stale. After a restart, so may a dropped peer's claim.
                dropped = any(other.hindered_until >= 0 for other in self._world.peers)
                if peer in self.echoing or (self._deaths and dropped):
                    self._excused.add((peer, step))
            case m.JoinPending():
                self.seen["parked"] += 1

    def _committed(self, run, delivery, actions):
        commit, world = delivery.commit, self._world
        batches = [self.batches[number] for number in numbers_in(delivery.payload)]
        link = Link(run.run_id, delivery, batches)
        self.seen[
            "skipped" if commit.skipped else "retried" if commit.attempt > 1 else "plain"
        ] += 1
        self._check_branch(link)
        if world.data_set and self.chain.check_samples(
            link, world.data_set, self.non_finite_places
        ):
            assert any("drops" in a.text for a in actions if isinstance(a, Log)), "drops are told"
            self.seen["dropped"] += 1
        self.chain.add(link)
        self._check_drift(link, run.config.drift_steps)
        calm = self.calm_since and batches and all(b.began_at > self.calm_since for b in batches)
        if calm and run.config.target_weight and not world.data_set:
            assert commit.weight >= run.config.target_weight, "a step has its target_weight"
        parent = self.chain.links.get(commit.previous)
        if parent and parent.run_id == run.run_id:
            counted = commit.totals.committed - parent.delivery.commit.totals.committed
            assert counted == 1 or self._losses, "counters continue"
            for before in parent.batches:
                self._check_survivor(before, link)

    def _note_turnout(self, coordinator, record):
        for link, seat in coordinator.machine.run.members.by_channel.items():
            peer, part = coordinator.peers[link], record.peers.get(seat.name)
            if part and part.standing == "aggregated" and peer.offered:
                self.last_included[peer] = peer.offered

    def _check_drift(self, link, every):
        """States are compared once, when the step is first due."""
        commit, stateful = link.delivery.commit, [batch for batch in link.batches if batch.model]
        if self.drifted_at and commit.step % every == 0 and commit.attempt == 1:
            earlier = all(max(self.drifted_at, self._repaired_at) < b.began_at for b in stateful)
            assert len({b.model.drift for b in stateful}) <= 1 or not earlier, "drift is left out"

    def _check_branch(self, link):
        """A step commits again only if the first commit was lost, and no healthy peer has it."""
        commit = link.delivery.commit
        earlier = self._steps.get((link.run_id, commit.step), commit.digest)
        self._steps[link.run_id, commit.step] = commit.digest
        if earlier != commit.digest:
            assert self._deaths, "no fork"
            for peer in self._world.living:
                if peer in self._stands_at and self._stands_at[peer].digest == earlier:
                    self.seen["dead branch"] += 1
                    assert self._losses, "no fork: the journal had the step"
                    known = self._joined_at[peer] < commit.step - 1
                    assert not known or peer.hindered_until >= 0, f"no fork: {peer} had the step"

    def _check_survivor(self, before, link):
        """A peer that was in the last step, and that no fault has hit since, is in this one."""
        peer, commit = before.peer, link.delivery.commit
        if not peer.alive or peer.hindered_until >= before.began_at - 0.1:
            return
        if (peer, commit.step) in self._excused or peer.name in self.namesakes:
            return
        if self._losses and self.sharing.lacking & {(peer, before.step), (peer, commit.step)}:
            return  # The only copy for it may have died with the coordinator.
        batch = peer.offered
        assert batch.step == commit.step, f"a healthy {peer} is awaited"
        if batch.finite and batch.weight:
            assert batch in link.batches, f"a lost peer costs only its own batch, not {peer}'s"
