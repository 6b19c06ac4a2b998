"""Each sample counts once per epoch. A gradient here has a 1 for each of its samples."""

import asyncio
import json
import signal

import numpy as np
import pytest

import gradnet
from tests.support.group import STREAMED

SAMPLES = 103
HOLDER = f"""
    import sys, gradnet
    with gradnet.connect(sys.argv[1], name="holder", from_step="latest") as peer:
        print("holds", len(peer.lease({SAMPLES}, 10)))
        input()
"""


class Counter:
    """A peer that adds up results, by epoch. The coordinator must use `sum`."""

    def __init__(self, peer, batch_size=4, width=SAMPLES, poison=None):
        self.peer, self.batch_size, self.width, self.poison = peer, batch_size, width, poison
        self.counts = np.zeros((3, SAMPLES))
        self.ends = {}
        """The last step of each epoch."""
        self._epoch = peer.epoch

    async def step(self):
        leases, gradient = [], np.zeros(self.width, np.float32)
        while lease := await self.peer.lease(SAMPLES, self.batch_size):
            leases.append(lease)
            gradient[lease.indices] += np.nan if self.poison in lease.indices else 1
            if await self.peer.ready(sum(map(len, leases))):
                break
        weight = sum(map(len, leases))
        self.add(
            await self.peer.aggregate(gradient if weight else None, weight=weight, leases=leases)
        )
        async for late in self.peer.missed():
            self.add(late)

    def add(self, result):
        if not result.skipped:
            self.counts[self._epoch] += result.gradients[:SAMPLES]
        self.ends[self._epoch], self._epoch = result.step, self.peer.epoch

    async def run(self, epochs=2):
        while self.peer.epoch < epochs:
            await self.step()


async def assert_each_sample_counts_once(counters, epochs=2):
    await asyncio.gather(*(counter.run(epochs) for counter in counters))
    for counter in counters:
        assert (counter.counts[:epochs] == 1).all()
        assert counter.ends == counters[0].ends


async def steps(counters, number):
    for _ in range(number):
        await asyncio.gather(*(counter.step() for counter in counters))


@pytest.mark.parametrize("target_weight", [None, 30])
async def test_unequal_batches_cover_each_epoch_and_its_tail_stalls_nobody(
    group, size, target_weight
):
    hub, *peers = await group("abc", aggregation="sum", timeout="1h", target_weight=target_weight)
    counters = [Counter(peer, n, size) for peer, n in zip(peers, [3, 8, 40], strict=True)]
    await assert_each_sample_counts_once(counters)
    stats = hub.stats()
    assert (stats["epoch"], stats["samples_left"], stats["failed_steps"]) == (2, SAMPLES, 0)


async def test_the_order_is_a_shuffle_that_depends_on_seed_and_epoch(group):
    orders = []
    for seed in (0, 0, 1):
        _, a = await group("a")
        for epoch in range(2):
            lease = await a.lease(SAMPLES, 1000, seed=seed)
            await a.aggregate(np.ones(1), leases=lease)
            assert (lease.epoch, sorted(lease.indices)) == (epoch, list(range(SAMPLES)))
            orders.append(tuple(lease.indices))
    assert orders[:2] == orders[2:4]
    assert len(set(orders)) == 4


@pytest.mark.parametrize(
    ("samples", "first"),
    [
        (10, [0, 1, 5]),
        (2**20 + 3, [782764, 105761, 411013]),
        (2**40, [366751245214, 630045776793, 284710917763]),
    ],
)
async def test_the_order_that_checkpoints_refer_to_never_changes(group, samples, first):
    _, a = await group("a")
    indices = (await a.lease(samples, 2**20 + 3, seed=7)).indices
    assert indices[:3].tolist() == first
    assert len(indices) == min(samples, 2**20 + 3)
    assert np.diff(np.sort(indices)).all()
    assert 0 <= indices.min() <= indices.max() < samples
    assert samples == 10 or abs(np.corrcoef(indices[1:], indices[:-1])[0, 1]) < 0.01


async def test_only_the_leases_that_a_contribution_names_are_spent(group):
    hub, a = await group("a")
    used, prefetched, unwanted = [await a.lease(SAMPLES, 10) for _ in range(3)]
    a.release(unwanted)
    await a.aggregate(np.ones(1), leases=used)
    assert hub.stats()["samples_left"] == SAMPLES - 10
    again = await a.lease(SAMPLES, 10)
    assert again.indices.tolist() == unwanted.indices.tolist()
    assert (await a.aggregate(np.ones(1), leases=[prefetched, again])).included
    assert not (await a.aggregate(np.ones(1), leases=used)).included
    assert hub.stats()["samples_left"] == SAMPLES - 30


@pytest.mark.parametrize("blow", [signal.SIGTERM, signal.SIGSTOP], ids=["terminated", "frozen"])
async def test_the_samples_of_a_peer_lost_in_mid_epoch_go_to_the_others(group, script, blow):
    hub, *peers = await group("ab", aggregation="sum", timeout=1 if blow == signal.SIGSTOP else 60)
    counters = [Counter(peer) for peer in peers]
    await steps(counters, 3)
    holder = script(HOLDER, hub.url)
    await asyncio.to_thread(holder.expect, "holds 10")
    holder.signal(blow)
    await assert_each_sample_counts_once(counters)


async def test_a_peer_that_is_cut_off_again_and_again_doubles_no_sample(group, join, relay, size):
    hub, a = await group("a", aggregation="sum", min_peers=2)
    link = relay(hub.url)
    counters = [Counter(a, 9, size), Counter(await join(link.url, "b"), 9, size)]
    for delay in (0, 0.0005, 0.002, 0.008):  # To cut at several points of a step.
        step = asyncio.create_task(steps(counters, 1))
        await asyncio.sleep(delay)
        link.unplug()
        link.plug_in()
        await step
    await assert_each_sample_counts_once(counters)
    assert hub.stats()["lost_peers"]


@pytest.mark.parametrize(("journal", "width"), [(True, STREAMED), (False, SAMPLES)])
async def test_an_epoch_goes_on_across_a_killed_coordinator(
    daemon, restart, join, tmp_path, journal, width
):
    settings = {"aggregation": "sum"} | ({"state_dir": tmp_path} if journal else {})
    hub = daemon(**settings)
    counters = [Counter(await join(hub.url, name), 3, width) for name in "abc"]
    await steps(counters, 3)
    counting = asyncio.create_task(assert_each_sample_counts_once(counters))
    await asyncio.sleep(0.001)  # Into the next step or so.
    restart(hub, **settings)
    await counting


async def test_a_checkpoint_carries_the_place_in_the_data_to_a_new_coordinator(group, join):
    _, *peers = await group("ab", aggregation="sum")
    before = [Counter(peer) for peer in peers]
    await steps(before, 4)
    (hub,) = await group("", aggregation="sum")
    position = json.loads(json.dumps(peers[0].position))
    after = Counter(await join(hub.url, "c", position=position), 7)
    after.counts = before[0].counts
    await assert_each_sample_counts_once([after])


async def test_samples_that_were_lent_again_cost_the_batch_and_raise_nothing(group):
    _, peer = await group("a", aggregation="sum")
    lost = await peer.lease(SAMPLES, SAMPLES)
    peer.release(lost)
    again = await peer.lease(SAMPLES, SAMPLES)
    assert sorted(again.indices) == sorted(lost.indices)
    assert (await peer.aggregate(np.ones(2), leases=[lost, again])).skipped
    assert peer.epoch == 0


async def test_a_batch_that_is_non_finite_three_times_is_dropped_and_reported(group, caplog):
    hub, *peers = await group("ab", aggregation="sum")
    counters = [Counter(peer, poison=50) for peer in peers]
    await asyncio.gather(*(counter.run(1) for counter in counters))
    counts, stats = counters[0].counts[0], hub.stats()
    assert (counts[50], counts.max(), stats["failed_steps"]) == (0, 1, 3)
    assert 1 <= stats["dropped_samples"] == (counts == 0).sum() <= 4
    assert "whose batch was non-finite 3 times" in caplog.text
    assert "too late" not in caplog.text


async def test_a_lease_released_as_failed_three_times_is_dropped(group):
    hub, a = await group("a")
    for _ in range(3):
        a.release(await a.lease(SAMPLES, SAMPLES), failed=True)
    assert not await a.lease(SAMPLES, SAMPLES)
    assert (await a.aggregate(None, weight=0)).skipped
    assert (a.epoch, hub.stats()["dropped_samples"]) == (1, SAMPLES)


async def test_a_peer_with_another_data_set_is_told_and_may_ask_again(group):
    _, a, b = await group("ab")
    await a.lease(SAMPLES, 1)
    with pytest.raises(
        gradnet.ConfigError, match="has 5 samples and seed 0, but the run's has 103"
    ):
        await b.lease(5, 1)
    assert await b.lease(SAMPLES, 1)


async def test_mistakes_with_leases_are_refused_before_anything_is_sent(group):
    _, a = await group("a")
    for size, batch_size, seed in [(0, 1, 0), (1, 0, 0), (1.5, 1, 0), (1, 1, -1), ("9", 1, 0)]:
        with pytest.raises(gradnet.ConfigError, match="must be a whole number"):
            await a.lease(size, batch_size, seed=seed)
    lease = await a.lease(SAMPLES, 2)
    for leases, complaint in [([lease, lease], "twice"), (lease.indices, "what lease")]:
        with pytest.raises(gradnet.GradientError, match=complaint):
            await a.aggregate(np.ones(1), leases=leases)
    assert (await a.aggregate(np.ones(1), leases=lease)).included
