"""The promises, checked as events happen against what the simulation itself knows to be true."""

from collections import Counter

from gradnet.errors import DisconnectedError, OutOfStepError
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Reduce, Send
from gradnet.protocol.status import stats_of
from tests.simulation.batches import Batch, numbers_in


class Checks:
    def __init__(self, clock, config):
        self.batches = {}
        self.results = {}
        """The one delivery of each (run id, step)."""
        self.seen = Counter()
        """The situations that came up, to show that the seeds reach them."""
        self.last_included = {}
        """By peer, its last batch that was in a result."""
        self._clock = clock
        self._config = config
        self._peers = {}  # By link.
        self._stands_at = {}  # By peer: the step and digest of the last result that it was handed.
        self._arrived = {}  # By link: the last batch to reach the coordinator, unless refused.
        self._refused = set()  # (link, step)
        self._replaced = set()
        self._owed = set()  # Batches that the step must hold, if their peers stay unhindered.
        self._committed = Counter()  # By run id.

    # At a peer

    def peer_joined(self, peer):
        self._peers[peer.welcome.link] = peer
        self._stands_at[peer] = (peer.welcome.step, peer.welcome.digest)

    def new_batch(self, peer, weight, finite):
        number, (step, digest) = len(self.batches) + 1, self._stands_at[peer]
        batch = Batch(number, peer, step + 1, digest, weight, finite, self._clock.now)
        self.batches[number] = batch
        return batch

    def result_handed(self, peer, delivery, included):
        commit, (step, digest) = delivery.commit, self._stands_at[peer]
        assert (commit.step, commit.previous) == (step + 1, digest), "in order, once"
        assert delivery == self.results[peer.welcome.run_id, commit.step], "one answer"
        own = any(batch.peer is peer for batch in self._batches_in(delivery))
        assert commit.skipped or included == own, "`included` tells the truth"
        self._stands_at[peer] = (commit.step, commit.digest)

    def peer_failed(self, peer, error):
        self.seen[type(error).__name__] += 1
        if isinstance(error, OutOfStepError):
            assert "another result" not in str(error), "no fork"
        else:
            assert isinstance(error, DisconnectedError), f"a clear error, not {error!r}"
            replaced = peer.welcome and peer.welcome.link in self._replaced
            assert replaced or peer.hindered_until >= 0, f"a healthy peer stays: {error}"

    # At the coordinator

    def contribution_arrived(self, link):
        self._arrived[link] = self._peers[link].offered

    def coordinator_decided(self, run, actions):
        """Called before the actions are carried out."""
        for action in actions:
            match action:
                case Send(link, m.Refused(step, code)):
                    assert code != "protocol", "a member hands in once for a step"
                    self.seen[f"refused: {code}"] += 1
                    self._arrived.pop(link)
                    self._refused.add((link, step))
                case Send(link, m.Dismissed(code, reason)):
                    assert code != "protocol" or "no Hello" in reason, f"in turn: {reason}"
                    self.seen[f"dismissed: {code}"] += 1
                    if code == "replaced":
                        self._replaced.add(link)
                case Reduce(step):
                    self._step_closes(run, step)
        history = run.steps.history
        delivery = history.get(history.latest)
        if delivery and (run.run_id, history.latest) not in self.results:
            self._committed_now(run, delivery)

    def coordinator_rests(self, run):
        stats = stats_of(run, 0, self._clock.now)
        parts = stats.completed_steps + stats.pending_steps + stats.failed_steps
        assert stats.total_steps == parts, "statistics add up"
        assert stats.committed_steps == self._committed[run.run_id], "statistics count commits"
        if stats.total_steps == stats.committed_steps:
            assert stats.pending_steps == stats.total_gradient_bytes == 0, "statistics show no step"
        elif stats.members:
            assert stats.waiting, "no silent wait"
            for_joiners = stats.state in ("starting", "paused")
            assert for_joiners or stats.waiting.peers, "no silent wait: it says for whom"
            assert set(stats.waiting.peers) <= set(run.roster.members), "no wait for the departed"
        self.seen[stats.state] += 1

    def _step_closes(self, run, step):
        arrived = (self._arrived.get(link) for link in run.roster.by_link)
        self._owed = {batch for batch in arrived if batch and batch.step == step}
        assert len(self._owed) >= self._config.min_peers, "no step closes below min_peers"
        for link in run.roster.by_link:
            last = self.last_included.get(self._peers.get(link))
            if last and last.step == step - 1 and self._is_healthy(last, step):
                assert self._arrived[link].step == step, f"a healthy {last.peer.name} is awaited"

    def _committed_now(self, run, delivery):
        commit, batches = delivery.commit, self._batches_in(delivery)
        self.results[run.run_id, commit.step] = delivery
        self._committed[run.run_id] += 1
        self.seen[
            "skipped" if commit.skipped else "retried" if commit.attempt > 1 else "plain"
        ] += 1
        if before := self.results.get((run.run_id, commit.step - 1)):
            assert commit.previous == before.commit.digest, "no fork"
        if commit.skipped:
            self._step_closes(run, commit.step)
        else:
            names = [batch.peer.name for batch in batches]
            assert names == sorted(set(names)) == list(commit.contributors), "whole and once"
            assert 0 < commit.weight == sum(batch.weight for batch in batches), "the true weight"
        for batch in batches:
            assert (batch.step, batch.builds_on) == (commit.step, commit.previous), "nothing stale"
            assert batch.finite, "nothing non-finite"
            self.last_included[batch.peer] = batch
        for batch in self._owed.difference(batches):
            present = batch.peer.welcome.link in run.roster.by_link
            if present and batch.finite and batch.weight and self._is_healthy(batch, commit.step):
                raise AssertionError(f"a lost peer costs only its own batch, not {batch}")

    def _is_healthy(self, batch, step):
        """Whether no fault has hit the peer since the batch, and `step` hasn't refused it."""
        peer = batch.peer
        return (
            peer.hindered_until < batch.began_at and (peer.welcome.link, step) not in self._refused
        )

    def _batches_in(self, delivery):
        return [self.batches[number] for number in numbers_in(delivery.payload)]
