"""Every commit that any coordinator made, and the promises that each must keep by itself."""

from dataclasses import dataclass

from gradnet.protocol.lineage import maker_of
from gradnet.protocol.messages import Commit


@dataclass
class Step:
    run_id: str
    commit: Commit
    batches: list
    retained: bool
    """Whether the coordinator had the result's bytes at the commit."""
    answer: tuple | None = None
    """What the first caller was handed."""


class Chain:
    """A tree, really: a commit that was lost with its coordinator is a dead branch."""

    def __init__(self):
        self.steps = {}
        """By digest."""
        self.last = None
        self._numbers = {}  # By run id and digest, the one model that stands there.

    def add(self, step):
        commit, batches = step.commit, step.batches
        if not commit.skipped:
            assert 0 < commit.weight == sum(batch.weight for batch in batches), "the weights add up"
        for batch in batches:
            assert (batch.step, batch.previous) == (commit.step, commit.previous), "no stale batch"
            assert batch.finite, "no batch with a NaN or infinity is summed"
            if batch.model:
                known = self._numbers.setdefault((step.run_id, batch.previous), batch.model.number)
                assert batch.model.number == known, "peers have one state"
        self.steps[commit.digest] = self.last = step

    def check_samples(self, step, size, non_finite):
        """Return how many samples the commit drops."""
        parent = self.steps.get(step.commit.previous)
        before, after = parent and parent.commit.data_position, step.commit.data_position
        used = [place for batch in step.batches for place in batch.places]
        if not after:
            assert not before, "the position in the data is kept"
            assert not used, "the position in the data is kept"
            return 0
        todo, epoch = (_places_in(before.todo), before.epoch) if before else (set(range(size)), 0)
        assert len(todo.intersection(used)) == len(used), "no sample counts twice"
        left = _places_in(after.todo)
        if after.epoch != epoch:
            assert left == set(range((epoch + 1) * size, (epoch + 2) * size)), "an epoch is whole"
            left = set()
        assert left <= todo.difference(used), "no sample counts twice: none is lent again"
        dropped = todo.difference(used, left)
        assert dropped <= non_finite, "no sample is lost"
        counted = after.dropped - (before.dropped if before else 0)
        assert len(dropped) == counted, "dropped samples are counted"
        return len(dropped)

    def passes(self, digest, position):
        """Whether the steps that led to `digest` went through `position`."""
        while digest != position.digest and digest in self.steps:
            digest = self.steps[digest].commit.previous
        return digest == position.digest

    def was_made_twice(self, lineage, number):
        maker = maker_of(lineage, number)
        return sum(s.run_id == maker and s.commit.step == number for s in self.steps.values()) > 1


def _places_in(ranges):
    return {place for start, stop in ranges for place in range(start, stop)}
