"""Every commit that any coordinator made, and the promises that each must keep by itself."""

from typing import NamedTuple

from gradnet.protocol.history import Delivery
from tests.simulation.batches import places_in


class Link(NamedTuple):
    run_id: str
    delivery: Delivery
    batches: list


class Chain:
    """A tree, really: a commit that was lost with its coordinator is a dead branch."""

    def __init__(self):
        self.links = {}
        """By digest."""
        self.last = None
        self._numbers = {}  # By run id and digest, the one model that stands there.

    def add(self, link):
        commit, batches = link.delivery.commit, link.batches
        if not commit.skipped:
            names = [batch.peer.name for batch in batches]
            assert names == sorted(set(names)) == list(commit.contributors), "whole and once"
            assert 0 < commit.weight == sum(batch.weight for batch in batches), "the true weight"
        for batch in batches:
            assert batch.builds_on[:2] == (commit.step - 1, commit.previous), "nothing stale"
            assert batch.finite, "nothing non-finite"
            if batch.model:
                self.stands(link.run_id, commit.previous, batch.model)
        self.links[commit.digest] = self.last = link

    def stands(self, run_id, digest, model):
        known = self._numbers.setdefault((run_id, digest), model.number)
        assert model.number == known, "one state"

    def check_samples(self, link, data_set, non_finite):
        """Return how many samples the commit drops."""
        commit, size = link.delivery.commit, data_set.size
        parent = self.links.get(commit.previous)
        before, after = parent and parent.delivery.commit.data_position, commit.data_position
        used = [place for batch in link.batches for place in places_in(batch.leases)]
        if not after:
            assert not before, "the position in the data is kept"
            assert not used, "the position in the data is kept"
            return 0
        todo, epoch = (
            (set(places_in(before.todo)), before.epoch) if before else (set(range(size)), 0)
        )
        assert len(todo.intersection(used)) == len(used), "no sample counts twice"
        left = set(places_in(after.todo))
        if after.epoch != epoch:
            assert left == set(range((epoch + 1) * size, (epoch + 2) * size)), "a whole epoch"
            left = set()
        assert left <= todo.difference(used), "no sample counts twice: a spent one is to do"
        dropped = todo.difference(used, left)
        assert dropped <= non_finite, "no sample is lost"
        assert len(dropped) == after.dropped - (before.dropped if before else 0), "drops count"
        return len(dropped)
