"""A JAX program needs no adapter: its pytrees, arrays and optax state come back as its own."""

import asyncio
import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradnet
from gradnet.errors import GradientError, StateError
from tests.support.group import join  # noqa: F401
from tests.tensors.aggregation import aggregate
from tests.tensors.test_own_types import Holder, given

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)

ROWS = {
    name: np.random.default_rng(seed).standard_normal((8, 3), np.float32)
    for seed, name in enumerate("ab")
}
OPTIMIZERS = {
    "adamw": optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 20))
    ),
    "injected": optax.inject_hyperparams(optax.sgd)(learning_rate=0.1, momentum=0.9),
    "noisy": optax.chain(optax.adafactor(0.1), optax.add_noise(0.01, 0.5, 0)),
    "nested": optax.apply_if_finite(optax.MultiSteps(optax.lion(0.1), 2), 3),
}


@partial(jax.tree_util.register_dataclass, data_fields=["w", "b"], meta_fields=["activation"])
@dataclasses.dataclass(frozen=True)
class Dense:
    w: jax.Array
    b: jax.Array
    activation: object


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, left, right):
        self.left, self.right = left, right

    def tree_flatten(self):
        return (self.left, self.right), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@jax.jit
@jax.grad
def gradient(params, rows):
    dense = params["dense"]
    return jnp.mean((dense.activation(rows @ dense.w + dense.b) - 0.5) ** 2)


class Model(Holder):
    def __init__(self, optimizer, seed=0):
        weights = jax.random.normal(jax.random.key(seed), (3, 2))
        params = {"dense": Dense(weights, jnp.zeros(2), jnp.tanh)}
        super().__init__({"params": params, "optimizer": optimizer.init(params)})
        self.update = jax.jit(optimizer.update)

    def apply(self, gradients):
        params = self.state["params"]
        updates, optimizer = self.update(gradients, self.state["optimizer"], params)
        self.state = {"params": optax.apply_updates(params, updates), "optimizer": optimizer}

    async def step(self, peer):
        result = await peer.aggregate(gradient(self.state["params"], ROWS[peer.name]))
        for each in [result, *[late async for late in peer.missed()]]:
            if not each.skipped:
                self.apply(each.gradients)
        return result


def plain(leaf):
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def assert_same(ours, theirs, tolerance=0.0):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert isinstance(one, jax.Array)
        assert one.dtype == other.dtype
        assert getattr(one, "weak_type", None) == getattr(other, "weak_type", None)
        np.testing.assert_allclose(
            plain(one).astype(float), plain(other).astype(float), 0, tolerance
        )


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
async def test_a_joiner_gets_optax_state_and_trains_as_one_process(coordinator, join, optimizer):  # noqa: F811
    hub = coordinator(drift_steps=1, heartbeat_timeout="5m", timeout="5m")
    models = {"a": Model(optimizer), "b": Model(optimizer, seed=1)}
    a = await join(hub.url, "a", state=models["a"])
    for _ in range(3):
        await models["a"].step(a)
    b = await join(hub.url, "b", state=models["b"])
    together = []

    async def train(peer):
        while len(together) < 3 or peer.step < together[2]:
            result = await models[peer.name].step(peer)
            if len(result.contributors) == 2 and result.step not in together:
                together.append(result.step)

    await asyncio.gather(train(a), train(b))
    assert_same(models["b"].state, models["a"].state)
    assert (hub.stats()["state_transfers"], hub.stats()["repairs"]) == (1, 0)
    alone = Model(optimizer)
    for step in range(1, a.step + 1):
        parts = [gradient(alone.state["params"], ROWS[n]) for n in "ab"[: 1 + (step in together)]]
        alone.apply(jax.tree.map(lambda *each: sum(each) / len(each), *parts))
    assert_same(models["b"].state, alone.state, 1e-4)


def test_gradients_come_back_as_the_callers_pytree_on_its_devices():
    def tree(value):
        placed = jax.device_put(jnp.full(2, value, jnp.bfloat16), jax.devices()[1])
        return Pair(Dense(placed, jnp.full(2, value, jnp.float32), "static"), None)

    gradients = aggregate({"a": tree(1), "b": tree(3)}).gradients
    assert_same(gradients, tree(2))
    assert gradients.left.w.devices() == {jax.devices()[1]}
    assert not gradients.left.b.committed


def test_an_accumulator_gives_the_callers_pytree():
    accumulator = gradnet.GradientAccumulator(2)
    for value in (1, 3):
        accumulator.add(Pair(value * jnp.ones(2), None))
    assert_same(accumulator.flush(), Pair(2 * jnp.ones(2), None))


def test_keys_weak_types_and_shardings_are_kept():
    halves = jax.NamedSharding(
        jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec("x")
    )

    def state(n):
        keys = [jax.random.key(n), jax.random.key(n, impl="rbg"), jax.random.PRNGKey(n)]
        weak = [jnp.asarray(n + 0.5), jnp.asarray(n), jnp.full(3, n + 0.5)]
        return Pair([*keys, *weak], jax.device_put(n * jnp.ones(4), halves))

    loaded = given(state(1), Holder(state(2)))
    assert_same(loaded, state(1))
    assert loaded.right.sharding == halves


def test_numpy_and_jax_peers_each_keep_their_kind_of_array():
    assert type(given(jnp.ones(2), Holder(np.zeros(2, np.float32)))) is np.ndarray
    assert_same(given(np.ones(2, np.float32), Holder(jnp.zeros(2))), jnp.ones(2))
    assert_same(given(jnp.ones(2), Holder(None)), jnp.ones(2))


def test_another_optimizer_is_named():
    words = r"at 'optimizer\.0'.*\(count, mu, nu\), and this peer's has a TraceState \(trace\)"
    with pytest.raises(StateError, match=words):
        given(Model(optax.adam(0.1)).state, Model(optax.sgd(0.1, momentum=0.9)))


def test_double_precision_is_not_silently_cut_down():
    jax.config.update("jax_enable_x64", True)
    try:
        theirs = {"w": jnp.ones(2, jnp.float64)}
    finally:
        jax.config.update("jax_enable_x64", False)
    with pytest.raises(StateError, match=r"at 'w'.*jax_enable_x64"):
        given(theirs, Holder({"w": jnp.zeros(2)}))


def test_a_gradient_inside_jit_is_refused_by_name():
    with pytest.raises(GradientError, match="'w' can't be read"):
        jax.jit(lambda w: aggregate({"a": {"w": w}}))(jnp.ones(2))
