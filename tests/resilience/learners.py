"""A model in which a step that is lost, doubled or forked shows, and peers that train it."""

import asyncio
import math
import zlib

import numpy as np

from tests.support import http
from tests.support.group import noise
from tests.support.waiting import WAIT_SECONDS, until, until_async

RATE = 0.01


def goal(name, size):
    """Where the data of the peer `name` pulls the weights."""
    return np.resize(noise(1009, zlib.crc32(name.encode())), size)


class Model:
    def __init__(self, size, value=0.0, ballast=0):
        self.weights = np.full(size, value, np.float32)
        self.updates = 0
        self.ballast = np.zeros(ballast, np.uint8)
        """Makes the state larger than the gradient. A joiner's differs, so that it travels."""
        self.reads = self.loads = 0

    def state_dict(self):
        self.reads += 1
        ballast = self.ballast + bool(self.updates)
        return {"weights": self.weights, "updates": self.updates, "ballast": ballast}

    def load_state_dict(self, state):
        self.weights[...], self.updates = state["weights"], state["updates"]
        self.loads += 1

    def gradient(self, name):
        return self.weights - goal(name, len(self.weights))

    def apply(self, result):
        if not result.skipped:
            self.weights -= RATE * result.gradients
            self.updates += 1


class Learner:
    def __init__(self, peer, model):
        self.peer, self.model = peer, model
        self.contributors = {}
        """By step, for the results that it has applied."""
        self.resyncs = []
        """The steps of its `resynced` results."""
        self.last_included = 0
        self.last = math.inf
        self.task = None

    async def step(self, **options):
        result = await self.peer.aggregate(self.model.gradient(self.peer.name), **options)
        self.apply(result)
        await self.catch_up()
        return result

    async def catch_up(self):
        async for late in self.peer.missed():
            self.apply(late)

    def apply(self, result):
        self.model.apply(result)
        if result.resynced:
            self.resyncs.append(result.step)
        else:
            self.contributors[result.step] = result.contributors
            self.last_included = result.step if result.included else self.last_included

    def start(self, pause=0.002):
        """Train in the background, taking `pause` for each gradient, until `finish`."""

        async def loop():
            while self.peer.step < self.last:
                await self.step()
                await asyncio.sleep(pause)

        self.task = asyncio.create_task(loop())
        return self

    async def reaches(self, condition):
        """Wait for `condition()`, or raise the error that ended its training."""
        await until_async(lambda: condition() or (self.task.done() and self.task.result()))

    async def reaches_stats(self, condition):
        """Wait until `condition` holds for the peer's own `/stats`."""
        url = self.peer.listen_url + "/stats"
        await asyncio.to_thread(until, lambda: condition(http.get(url)))

    async def contributes(self):
        before = self.last_included
        await self.reaches(lambda: self.last_included > before)


async def train(learners, last):
    """Train together up to step `last`."""
    for each in learners:
        each.last = last
    async with asyncio.timeout(WAIT_SECONDS):
        await asyncio.gather(*(each.start(0).task for each in learners))
    for each in learners:
        each.last = math.inf


async def finish(learners):
    """End training in the background at one step, once each has contributed again."""
    await asyncio.gather(*(each.contributes() for each in learners))
    last = max(each.peer.step for each in learners) + 2
    for each in learners:
        each.last = last
    async with asyncio.timeout(WAIT_SECONDS):
        await asyncio.gather(*(each.task for each in learners))


def assert_one_model(learners, gone=(), start=0.0):
    """All are equal to the bit, and what float64 makes of each step's contributors."""
    first, contributors = learners[0], {}
    for each in [*learners, *gone]:
        for number, names in each.contributors.items():
            assert contributors.setdefault(number, names) == names
    assert sorted(contributors) == list(range(1, first.peer.step + 1))
    expected = np.full(min(1009, len(first.model.weights)), start)
    used = [names for _, names in sorted(contributors.items()) if names]
    for names in used:
        expected -= RATE * (expected - np.mean([goal(n, len(expected)) for n in names], axis=0))
    expected = np.resize(expected, len(first.model.weights))
    np.testing.assert_allclose(first.model.weights, expected, atol=1e-4)
    for each in learners:
        assert each.model.weights.tobytes() == first.model.weights.tobytes()
        assert (each.model.updates, each.peer.position) == (len(used), first.peer.position)
