"""The promises that matter once others than the coordinator reduce."""

from gradnet.errors import OutOfStepError
from gradnet.protocol import messages as m
from gradnet.protocol.history import Delivery
from gradnet.protocol.traffic import COORDINATOR


class Sharing:
    def __init__(self, world, checks):
        self.sums = {}
        """By checksum: each result that there would be if all its shares were like one of them."""
        self.lacking = set()
        """(peer, step): at the commit, this contributor had yet to fetch the result."""
        self._world = world
        self._checks = checks
        self._seen = checks.seen
        self._followers = {}  # By peer: the `Run` that it has been in from the start, if just one.

    def told(self, run, link, message):
        peer = self._world.coordinator.peers[link]
        match message:
            case m.Welcome():
                self._followers[peer] = run if self._followers.get(peer, run) is run else None
            case m.Plan(layout=layout, shares=shares):
                blocks = [block for share in shares for block in share.blocks]
                assert blocks == list(range(len(blocks))), "each block has one reducer"
                mesh = run.planner.routes
                caller = mesh.by_channel.get(link)
                for reducer in filter(None, (mesh.listeners.get(share.node) for share in shares)):
                    assert not caller or caller.reaches(reducer), "a plan uses only paths that work"
                self._seen["sharded"] += any(share.node != COORDINATOR for share in shares)
                self._seen["no share for the coordinator"] += all(share.node for share in shares)
                assert layout.nbytes > m.INLINE_BYTES or len(shares) == 1, "small ones stay whole"
            case m.Assign():
                self._seen["share for a", type(peer).__name__] += 1
            case m.Probe(seconds=seconds):
                self._seen["measured" if seconds else "probed"] += 1
            case m.UploadShare():
                self._seen["collected"] += 1
            case m.Dismissed(reason=reason) if "keeps failing to come" in reason:
                hindered = any(other.hindered_until >= 0 for other in self._world.peers)
                assert hindered, "a path's failure keeps no joiner from the state"
            case m.Donate(joiner=joiner):
                self._seen["state fetched directly" if joiner else "state relayed"] += 1

    def committed(self, run, commit):
        """Return the result as it truly is, whether the coordinator has it or not."""
        kept = run.steps.history.get(commit.step)
        if commit.skipped:
            return kept
        assert commit.checksum in self.sums, "whole and once: all shares sum the same batches"
        payload = self.sums[commit.checksum]
        assert not kept or kept.payload == payload, "one answer: the coordinator's copy is right"
        self._seen["held by the peers alone"] += not kept
        for link in run.members.by_channel:
            peer = self._world.coordinator.peers[link]
            if peer.alive and peer.member and not peer.member.error and not peer.holds(commit):
                if peer.name in commit.contributors:
                    self.lacking.add((peer, commit.step))
                assert kept or peer.model, f"a result is within reach of {peer}"
        return Delivery(commit, payload)

    def peer_failed(self, peer, error):
        """However long it was gone, a peer without a state is replayed from what is retained."""
        run = self._world.coordinator.machine.run
        if peer.model or not peer.member or self._followers.get(peer) is not run:
            return
        if isinstance(error, OutOfStepError) and peer.name not in self._checks.namesakes:
            needed = run.steps.history.commit(peer.member.results.held.step + 1)
            assert not needed, f"no gap in what is retained: {peer} {error}"

    def spare_failed(self, spare, message):
        echoed = spare in self._checks.echoing
        assert echoed or spare.name in self._checks.namesakes, f"a reducer stays: {message}"
