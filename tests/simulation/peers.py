"""Users' programs. They know gradnet by its public calls, and by the PyTorch wrapper's intents."""

import asyncio
import contextlib
import zlib
from dataclasses import dataclass
from functools import cache

import numpy as np

import gradnet
from gradnet.peer.early import EarlyGradient
from gradnet.tensors.packing import Packed
from tests.simulation.arithmetic import Feedback, make_gradient
from tests.simulation.nodes import URL, Client

_TENSORS = 3


@dataclass
class Model:
    """What a peer gives as `state=`."""

    number: int
    """Chained from an initial value and every result applied since."""
    drift: int = 0
    rounding: float = 0.0
    """Far within `drift_tolerance`."""

    def state_dict(self):
        return {"number": self.number, "weights": np.array([1.0, self.drift, self.rounding])}

    def load_state_dict(self, state):
        self.number, (_, self.drift, self.rounding) = state["number"], state["weights"].tolist()


@dataclass(eq=False)
class Batch:
    """One call of `aggregate`."""

    peer: "Peer"
    step: int
    previous: str
    """The digest of the result that it builds on."""
    model: Model | None
    weight: float
    places: list
    """Those of its leased samples, in the endless order of the data set."""
    gradient: np.ndarray | None
    finite: bool
    began_at: float


class Peer(Client):
    """A training loop: lease, compute, `aggregate`, `missed`, and again."""

    def __init__(self, world, name, model, **start):
        super().__init__(world, name, listens=world.random.random() < world.listening)
        self.model = model
        """`None` for a peer without `state=`."""
        self.api = None
        self.finished = False
        self.tensor_names = list(world.tensor_names)
        """It uses the first, and changes over when that is refused."""
        self._start_from = start
        self._pace = self.random.choice([0.1, 0.2, 0.3])
        self._waiting = None

        # What faults make it do next.
        self.poisoned = False
        self.extra_compute = self.time_away = 0.0
        self.timeout = None
        self.forgetful_until = 0.0
        """Until then it doesn't call `missed`."""

        # What the checks keep about it.
        self.stands_at = None
        """The step and digest of its last result."""
        self.handed_in = None
        """Its last batch that went out."""
        self.downloaded = set()
        """The checksums of its provisional results."""
        self.wants_state = self.bound = False
        self.feedback = Feedback(world.config)

    def give_up_waiting(self):
        """Cancel the call of `aggregate` that is under way."""
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)

    async def main(self):
        options = {"name": self.name, "job": self.world.job, "state": self.model}
        try:
            self.api = await gradnet.connect_async(
                URL, **options, **self.settings, **self._start_from
            )
            await self._train()
            self.finished = True
        except gradnet.GradnetError as error:
            self.clock.note(self.name, repr(error))
            self.check(self.world.checks.peer_failed, self, error)
        except AssertionError as error:
            self.clock.fail(error)
        finally:
            self.alive = False
            if self.api:
                await self.api.close()

    async def _train(self):
        self.world.checks.peer_joined(self)
        await self._catch_up()
        while not self.world.is_done(self.api):
            batch, leases = await self._accumulate()
            if self.world.overlapping and batch.gradient is not None:
                await self._backward(batch)
            with self._tolerating_refusals():
                await self._aggregate(batch, leases)
            if self.world.evaluating and self.api.step % 3 == 0:
                await self._evaluate()
            if self.time_away:
                await self._go_away()
            if self.clock.now < self.forgetful_until:
                self.hinder()
            else:
                with self._tolerating_refusals():
                    await self._catch_up()

    @contextlib.contextmanager
    def _tolerating_refusals(self):
        """After a timeout, the refusal of that contribution may come from a later call."""
        try:
            yield
        except (gradnet.LayoutError, gradnet.TransferError, TimeoutError) as error:
            self.hinder()
            self.world.seen["caller gives up"] += isinstance(error, TimeoutError)
            if isinstance(error, gradnet.LayoutError):
                self.tensor_names.reverse()

    async def _accumulate(self):
        world, api, began_at = self.world, self.api, self.clock.now
        weight, leases, places, finite = 0.0, [], [], True
        while True:
            self.reach("leasing")
            lease = world.samples and await api.lease(world.samples, 2)
            if world.samples and not lease:
                break
            await self._compute()
            its_places = _places_of(lease, world.samples) if lease else []
            if self.poisoned or world.bad_place in its_places:
                self.poisoned = False
                if lease and self.random.random() < 0.5:  # The caller notices.
                    world.checks.non_finite_places.update(its_places)
                    api.release(lease, failed=True)
                    self.hinder()  # It reports no work, so several such batches outlast `timeout`.
                    continue
                finite = False
            leases += [lease] if lease else []
            places += its_places
            weight += len(its_places) or self.random.choice([0.0, 1.0, 2.0, 3.0])
            if await api.ready(weight):
                break
        gradient = None
        if leases or not world.samples:
            gradient = make_gradient(self.random, world.config, self.name, world.values)
        if not finite:
            gradient[self.random.randrange(len(gradient))] = self.random.choice([np.nan, np.inf])
        (step, digest), model = self.stands_at, self.model and Model(**vars(self.model))
        batch = Batch(self, step + 1, digest, model, weight, places, gradient, finite, began_at)
        return batch, leases

    async def _compute(self):
        self.reach("computing")
        seconds = self.random.uniform(0.02, self._pace) + self.extra_compute
        if self.extra_compute:
            self.hinder(seconds)
        self.extra_compute = 0.0
        await asyncio.sleep(seconds)

    async def _backward(self, batch):
        """Supply the gradient's tensors, the last first. Now and then the guess is wrong."""
        self.reach("in its backward pass")
        error = self.random.choice([None] * 9 + ["weight", "values", "twice", "no guess"])
        for _ in range({"twice": 2, "no guess": 0}.get(error, 1)):
            parts = np.array_split(batch.gradient + (error == "values"), _TENSORS)
            layout = Packed.from_tree({self.tensor_names[0]: parts})[0].layout
            early, order = EarlyGradient(layout), tuple(reversed(range(_TENSORS)))
            self.api._calls.intend(early, batch.weight + (error == "weight"), order, "")
            for index in order[: self.random.choice([_TENSORS, _TENSORS - 1])]:
                await asyncio.sleep(self.random.uniform(0.0, 0.06))
                early.supply({index: parts[index]})
            if self.extra_compute:
                await self._compute()

    async def _aggregate(self, batch, leases):
        self.reach("aggregating")
        array = None if batch.gradient is None else batch.gradient.copy()
        timeout, self.timeout = self.timeout, None
        try:
            async with asyncio.timeout(None) as self._waiting:
                result = await self.api.aggregate(
                    None if array is None else {self.tensor_names[0]: self._tensors(array)},
                    weight=batch.weight,
                    leases=leases,
                    timeout=timeout,
                    scalars={"batch": self.world.checks.number_for(batch)},
                )
        finally:
            self._waiting = None
            if array is not None:
                array[:] = 100.0  # It is the caller's again, whatever became of the call.
        self._apply(result)

    def _tensors(self, array):
        return np.array_split(array, _TENSORS if self.world.overlapping else 1)

    async def _catch_up(self):
        self.reach("catching up")
        async for result in self.api.missed():
            self._apply(result)

    def _apply(self, result):
        tensors = [] if result.skipped else next(iter(result.gradients.values()))
        values = np.concatenate(tensors) if tensors else None
        if self.model and not result.skipped:
            self.model.number = zlib.crc32(values, self.model.number)
        self.world.checks.result_handed(self, result, values)
        for tensor in tensors:
            tensor[:] = 100.0  # It is the caller's to keep.

    async def _evaluate(self):
        """Each peer gives a name of its own, so that an answer shows who took part."""
        key = f"{self.api.step} {self.world.peers.index(self)}"
        self.world.checks.average_returned(await self.api.average({key: 1.0}))

    async def _go_away(self):
        self.reach("away")
        seconds, self.time_away = self.time_away, 0.0
        self.hinder(seconds)
        with self.api.away():
            await asyncio.sleep(seconds)


class Stranger(Client):
    """It has another job, or a checkpoint from elsewhere. If it is let in, it leaves at once."""

    def __init__(self, world, name):
        super().__init__(world, name, listens=False)

    async def main(self):
        run, step = f"elsewhere-{next(self.world.numbers)}", self.random.choice([1, 3, 1000])
        position = {"version": 1, "run_id": run, "step": step, "digest": run, "data": None}
        oddity = self.random.choice([{"job": run}, {"position": position}])
        options = {"name": self.name, "job": self.world.job, "state": Model(0), **oddity}
        with contextlib.suppress(gradnet.GradnetError):
            async with gradnet.connect_async(URL, **options, **self.settings):
                pass


def _places_of(lease, size):
    return [lease.epoch * size + _order(size, lease.epoch).index(row) for row in lease.indices]


@cache
def _order(size, epoch):
    """Checkpoints depend on this shuffle, so it never changes."""
    return np.random.RandomState([0, epoch]).permutation(size).tolist()
