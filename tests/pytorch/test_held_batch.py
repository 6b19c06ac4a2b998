"""A step spends the batch that the loop holds, however the loop came by it."""

# ruff: noqa: F811
from collections import deque

import pytest
import torch
from torch.utils.data import DataLoader

import gradnet
from gradnet.torch import LeaseSampler
from tests.pytorch.counting import SAMPLES, assert_counts, counter, hub, trained_on  # noqa: F401
from tests.pytorch.support import each

WORKERS = {"num_workers": 2, "persistent_workers": True}
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def handed_on(loader):
    for rows in loader:
        yield rows.clone()


class OneAhead:
    def __init__(self, loader):
        self.batches = iter(loader)
        self.ahead = next(self.batches, None)

    def __iter__(self):
        return self

    def __next__(self):
        held, self.ahead = self.ahead, next(self.batches, None)
        if held is None:
            raise StopIteration
        return held


def buffered(loader):
    queue = deque()
    for rows in loader:
        queue.append(rows)
        if len(queue) > 2:
            yield queue.popleft()
    yield from queue


class Witness:
    """Checks after each step that a checkpoint would count just what the loop has had as seen."""

    def __init__(self, counter):
        self.counter, self.seen, self.skipped = counter, set(), set()

    def skip(self, rows):
        self.skipped |= set(rows.tolist())

    def step(self, rows):
        self.counter.step(rows)
        self.seen |= set(rows.tolist())
        assert self.counter.optimizer.epoch or self.counter.spent == self.seen | self.skipped

    def check(self, hub):
        assert self.counter.counts.tolist() == [row not in self.skipped for row in range(SAMPLES)]
        assert trained_on(hub) == SAMPLES - len(self.skipped)


@pytest.mark.parametrize("skipped", [{0}, {0, 1, 4, 9}, {10}], ids=str)
@pytest.mark.parametrize(
    ("loading", "reader"),
    [({}, iter), ({}, handed_on), ({}, OneAhead), (WORKERS, iter), (WORKERS, OneAhead)],
    ids=["plain", "generator", "ahead", "workers", "workers and ahead"],
)
def test_a_batch_that_is_passed_over_counts_as_seen(hub, counter, loading, reader, skipped):
    witness = Witness(a := counter(hub, size=10, loading=loading))
    while not a.optimizer.epoch:
        for number, rows in enumerate(reader(a.loader)):
            if number in skipped:
                witness.skip(rows)
                continue
            witness.step(rows)
    witness.check(hub)


def test_a_loop_that_calls_next_may_pass_over_its_first_batch(hub, counter):
    witness = Witness(a := counter(hub, size=10))
    batches = iter(a.loader)
    for number in range(11):
        rows = next(batches)
        if not number:
            witness.skip(rows)
            continue
        witness.step(rows)
    witness.check(hub)


def test_a_batch_may_be_passed_over_after_its_backward_pass(hub, counter):
    witness = Witness(a := counter(hub, size=10))
    for number, rows in enumerate(a.batches(1)):
        if number in (0, 3, 10):
            a.backward(rows)
            a.optimizer.zero_grad(set_to_none=number != 3)
            witness.skip(rows)
            continue
        witness.step(rows)
    witness.check(hub)


@pytest.mark.parametrize("reader", [buffered, list])
def test_batches_from_a_buffer_are_counted_in_order(hub, counter, reader):
    witness = Witness(a := counter(hub, size=10))
    for rows in reader(a.loader):
        witness.step(rows)
    witness.check(hub)


def test_a_skip_behind_a_buffer_is_refused(hub, counter):
    a = counter(hub, size=10)
    batches = buffered(a.loader)
    a.step(next(batches))
    next(batches)
    with pytest.raises(gradnet.ConfigError, match="Loop over the loader itself"):
        a.step(next(batches))
    assert trained_on(hub) == 10


def test_a_batch_taken_before_a_for_over_the_same_iterator_is_refused(hub, counter):
    a = counter(hub)
    batches = iter(a.loader)
    next(batches)
    for rows in batches:
        with pytest.raises(gradnet.ConfigError, match=r"as in next\(iter\(loader\)\)"):
            a.step(rows)
        break


def test_the_next_batch_may_be_fetched_before_the_backward_pass(hub, counter):
    a, seen = counter(hub, size=10), set()
    batches = iter(a.loader)
    rows = next(batches)
    for _ in range(5):
        seen |= set(rows.tolist())
        loss = -a.model(rows).sum()
        rows = next(batches)
        loss.backward()
        a.optimizer.step()
        assert a.spent == seen


class Held:
    """Row `slow` loads only once `go` is set."""

    def __init__(self, slow):
        self.slow, self.go = slow, torch.multiprocessing.Event()

    def __getitem__(self, row):
        assert row != self.slow or self.go.wait(60)
        return row


@pytest.mark.skipif(torch.__version__ < "2.6", reason="in_order is new in torch 2.6")
def test_batches_may_come_out_of_order(hub, counter):
    witness = Witness(a := counter(hub, size=10))
    data = Held(slow := int(next(iter(a.loader))[0]))
    sampler = LeaseSampler(a.optimizer, SAMPLES, 10)
    for number, rows in enumerate(
        DataLoader(data, batch_sampler=sampler, num_workers=2, in_order=False)
    ):
        assert number > 1 or slow not in rows
        witness.step(rows)
        if number == 1:
            data.go.set()
    witness.check(hub)


def test_looking_at_batches_spends_none(hub, counter):
    witness = Witness(a := counter(hub, size=10))
    assert len(list(a.loader)) == 11
    a.backward(next(iter(a.loader)))
    a.optimizer.zero_grad()
    left_open = iter(a.loader)
    next(left_open)
    for rows in a.batches(1):
        next(iter(a.loader))
        witness.step(rows)
    witness.check(hub)


@pytest.mark.parametrize("loading", [{}, WORKERS], ids=["plain", "workers"])
def test_breaking_off_spends_only_what_was_trained_on(hub, counter, loading):
    witness = Witness(a := counter(hub, size=10, loading=loading))
    while not a.optimizer.epoch:
        for number, rows in enumerate(a.loader):
            if number == 3:
                break
            witness.step(rows)
    witness.check(hub)


@pytest.mark.parametrize("reader", [iter, OneAhead])
def test_several_batches_behind_one_step_weigh_together(hub, counter, reader):
    a = counter(hub, size=10)
    for number, rows in enumerate(reader(a.loader), 1):
        a.backward(rows)
        if number % 4 == 0:
            a.optimizer.step()
            a.optimizer.zero_grad()
            assert len(a.spent) == 10 * number
    with pytest.raises(gradnet.ConfigError, match="end of each pass"):
        a.train(1)
    a.optimizer.step()
    assert [record["weight"] for record in hub.get("/steps")] == [40, 40, 23]
    assert_counts(1, a)


def test_a_loop_that_never_steps_is_told(hub, counter):
    with pytest.raises(gradnet.ConfigError, match="no step in 32 passes"):
        deque(counter(hub, size=50).batches(1))


def test_a_loop_that_passes_over_each_first_batch_lets_the_epochs_end(coordinator, counter):
    def work(peer):
        while peer.optimizer.epoch < 2:
            for number, rows in enumerate(peer.loader):
                if not number:
                    continue
                peer.step(rows)
        return peer.counts

    hub = coordinator(aggregation="sum", start_peers=2)
    ours, theirs = each([counter(hub, "a", size=SAMPLES), counter(hub, "b", size=SAMPLES)], work)
    assert ours.tolist() == theirs.tolist() == [0] * SAMPLES


@pytest.mark.parametrize("reader", [iter, OneAhead])
def test_two_steps_on_a_batch_stay_in_turn_to_the_epochs_end(coordinator, counter, caplog, reader):
    def work(peer):
        while peer.optimizer.epoch < 2:
            for rows in reader(peer.loader):
                assert peer.optimizer.global_step % 2 == 0
                for _ in range(2):
                    peer.step(rows)
        return peer

    hub = coordinator(aggregation="sum", start_peers=3)
    peers = [counter(hub, name, size=size) for name, size in zip("abc", (7, 20, 60), strict=True)]
    assert_counts(4, *each(peers, work))
    weights = [record["weight"] for record in hub.get("/steps")]
    assert weights[::2] == weights[1::2]
    assert sum(weights[::2]) == 2 * SAMPLES
    assert "hands in none" not in caplog.text


@pytest.mark.parametrize("loading", [{}, WORKERS], ids=["plain", "workers"])
def test_a_pass_is_an_epoch_also_for_a_peer_that_runs_out_first(coordinator, counter, loading):
    def work(peer):
        epochs = []
        for _ in range(3):
            for rows in peer.loader:
                peer.step(rows)
            epochs.append(peer.optimizer.epoch)
        return epochs

    hub = coordinator(aggregation="sum", start_peers=2)
    peers = [counter(hub, name, size=7, loading=loading) for name in "ab"]
    assert each(peers, work) == [[1, 2, 3]] * 2
    assert_counts(3, *peers)


@pytest.mark.parametrize("names", ["a", "ab"])
def test_fetching_before_the_backward_pass_goes_on_through_an_epochs_end(
    coordinator, counter, names
):
    def work(peer):
        def endless():
            while True:
                yield from peer.loader

        batches = endless()
        rows = next(batches)
        while peer.optimizer.epoch < 3:
            loss = -peer.model(rows).sum()
            rows = next(batches)
            loss.backward()
            peer.optimizer.step()
            peer.optimizer.zero_grad()
        return peer

    hub = coordinator(aggregation="sum", start_peers=len(names))
    assert_counts(3, *each([counter(hub, name, size=10) for name in names], work))


@pytest.mark.parametrize("per_step", [False, True], ids=["alone", "beside one in steps"])
def test_a_scheduler_that_is_stepped_after_each_pass_moves_once_in_an_epoch(
    coordinator, counter, per_step
):
    def work(peer):
        halving, passes = torch.optim.lr_scheduler.StepLR(peer.optimizer, 1, 0.5), 0
        if per_step:
            peer.optimizer.track(other=torch.optim.lr_scheduler.ExponentialLR(peer.optimizer, 1))
        while peer.optimizer.epoch < 3:
            for rows in OneAhead(peer.loader):
                peer.step(rows)
            halving.step()
            passes += 1
        return passes

    hub = coordinator(aggregation="sum", start_peers=2)
    peers = [counter(hub, name, size=7) for name in "ab"]
    if per_step:
        with pytest.raises(gradnet.ConfigError, match="only when optimizer"):
            each(peers, work)
    else:
        assert max(each(peers, work)) > 3
        assert_counts(1.75, *peers)
