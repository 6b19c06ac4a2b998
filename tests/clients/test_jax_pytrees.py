"""Pytrees of every kind pass as gradients and as state, and JAX can't tell that they travelled."""

import collections
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradnet
from gradnet.errors import GradientError, StateError
from gradnet.peer.caller_state import CallerState
from tests.clients.test_jax import Dense, Pair
from tests.tensors.aggregation import aggregate
from tests.tensors.test_own_types import Holder, given


class Named(NamedTuple):
    value: Any
    rest: Any = ()


class Part(enum.IntEnum):
    BODY = 1
    HEAD = 2


@jax.tree_util.register_static
class Name(str):
    pass


@jax.tree_util.register_pytree_node_class
class ArrayLike(Pair):
    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.left * self.right, dtype)


@jax.tree_util.register_pytree_with_keys_class
class Twins(Pair):
    def tree_flatten_with_keys(self):
        return [("twin", self.left), ("twin", self.right)], None


def labelled(base):
    """A registered subclass of a built-in container, with a static label."""

    @jax.tree_util.register_pytree_node_class
    class Labelled(base):
        label = None

        def tree_flatten(self):
            return [base(self)], self.label

        @classmethod
        def tree_unflatten(cls, label, children):
            made = cls(children[0])
            made.label = label
            return made

    return lambda items: Labelled.tree_unflatten("label", [items])


LABELLED = {base: labelled(base) for base in (dict, list, tuple)}


class WithStatic(NamedTuple):
    value: Any
    name: str


jax.tree_util.register_pytree_node(
    WithStatic, lambda node: ([node.value], node.name), lambda name, one: WithStatic(*one, name)
)

TREES = {
    "a bare 0-d array": lambda x: x[0],
    "static fields": lambda x: Dense(x, Dense(-x, None, "inner"), jnp.tanh),
    "empty nodes": lambda x: [(), optax.EmptyState(), Named(x, optax.MaskedNode()), {}, None, -x],
    "a static node": lambda x: {"name": Name("model"), "w": x},
    "standard mappings": lambda x: collections.OrderedDict(z=x, a=collections.defaultdict(a=-x)),
    "a partial": lambda x: jax.tree_util.Partial(jnp.add, x, out=-x),
    "a registered dict": lambda x: LABELLED[dict]({"w": x}),
    "a registered list": lambda x: LABELLED[list]([x, -x]),
    "a registered tuple": lambda x: LABELLED[tuple]((x, -x)),
    "a registered named tuple": lambda x: WithStatic(x, "static"),
    "a node that is like an array": lambda x: ArrayLike(x, -x),
    "children of one name": lambda x: Twins(x, -x),
    "tuples as keys": lambda x: {("layer", 0): x, ("layer", 1): -x},
    "enums as keys": lambda x: {Part.BODY: x, Part.HEAD: -x},
    "half precision": lambda x: [x.astype(jnp.bfloat16), x.astype(jnp.float16)],
    "no elements": lambda x: [x[:0], x],
    "weak types": lambda x: [jnp.asarray(float(x[0])), jnp.full(3, float(x[0]))],
    "complex values": lambda x: [x * (1 - 2j), x[0] * 1j, jnp.asarray(float(x[0]) * 1j)],
}
each_tree = pytest.mark.parametrize("make", TREES.values(), ids=TREES)


def two(value):
    return jnp.full(2, value, jnp.float32)


def described(tree):
    """Equal for two pytrees only if their structures, keys, types and bits are."""

    def leaf(array):
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        bits = np.asarray(jax.random.key_data(array) if is_key else array).tobytes()
        weak = getattr(array, "weak_type", False)
        return isinstance(array, jax.Array), array.dtype, array.shape, weak, bits

    pairs, structure = jax.tree.flatten_with_path(tree)
    return structure, [(repr(path), leaf(array)) for path, array in pairs]


@each_tree
def test_as_gradients(make):
    result = aggregate({"a": make(two(1)), "b": make(two(3))})
    assert described(result.gradients) == described(make(two(2)))
    assert described(result.gradients_like(make(two(0)))) == described(make(two(2)))


@each_tree
def test_as_state(make):
    assert described(given(make(two(1)), Holder(make(two(5))))) == described(make(two(1)))


def test_a_peer_that_has_handed_in_nothing_gives_a_result_its_types(coordinator):
    def everything(value):
        return [(), *(make(two(value)) for make in TREES.values())]

    hub = coordinator()
    with gradnet.connect(hub.url) as first:
        first.aggregate(everything(2))
        with gradnet.connect(hub.url) as late:
            (result,) = late.missed()
    assert described(result.gradients_like(everything(0))) == described(everything(2))


def test_complex_values_count_in_the_norm_by_their_magnitude():
    assert aggregate({"a": jnp.array([3 + 4j])}).grad_norm == 5


def mixed():
    discrete = {"order": jnp.arange(3), "on": jnp.array(True), "codes": jnp.ones(2, jnp.int4)}
    return Named(two(1), {**discrete, "key": jax.random.key(1)})


@pytest.mark.parametrize("compile_", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_leaves_without_a_gradient_come_back_as_float0(compile_):
    gradient = compile_(jax.grad(lambda params, x: x * params.value.sum(), allow_int=True))
    ours, theirs, mean = (gradient(mixed(), x) for x in (1.0, 3.0, 2.0))
    assert described(aggregate({"a": theirs, "b": ours}).gradients) == described(mean)

    accumulator = gradnet.GradientAccumulator(2)
    accumulator.add(ours)
    accumulator.add(theirs)
    assert described(accumulator.flush()) == described(mean)


def test_zeros_may_stand_for_float0_and_come_back_as_new_arrays():
    gradient = jax.grad(lambda params: params.value.sum(), allow_int=True)(mixed())
    zeros = jax.tree.map(jnp.zeros_like, mixed())
    result = aggregate({"a": gradient, "b": zeros}, {"a": 1, "b": 0})
    assert described(result.gradients) == described(zeros._replace(value=two(1)))
    assert result.gradients.rest["order"] is not zeros.rest["order"]  # Which may be donated.


def test_other_integers_are_not_silently_dropped():
    with pytest.raises(GradientError, match=r"'count' has dtype int32"):
        aggregate({"a": {"w": two(1), "count": jnp.array(7)}})


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.complex64, jnp.int32])
def test_an_array_that_was_donated_is_named(dtype):
    array = jnp.zeros(2, dtype)
    array.delete()
    with pytest.raises(GradientError, match=r"'w' can't be read: .*deleted"):
        aggregate({"a": {"w": array}})


LEAVES = {
    "keys": lambda n: jax.random.split(jax.random.key(n), (2, 3)),
    "integers": lambda n: [jnp.array(n), jnp.full(2, n, jnp.uint8), jnp.array(n == 1)],
    "float8": lambda n: [two(n).astype(kind) for kind in (jnp.float8_e4m3fn, jnp.float8_e5m2)],
    "four bits": lambda n: [jnp.full(99, -n, jnp.int4), jnp.full(2, n, jnp.uint4)],
    "float0": lambda n: [two(n), np.zeros((2, 3), jax.dtypes.float0)],
}


@pytest.mark.parametrize("make", LEAVES.values(), ids=LEAVES)
def test_a_state_may_hold_arrays_of_any_dtype(make):
    assert described(given(make(1), Holder(make(2)))) == described(make(1))


def test_functions_that_are_leaves_of_a_registered_class_stay_the_receivers():
    loaded = given(Pair(two(1), [jax.nn.relu, jnp.tanh]), Holder(Pair(two(2), [jax.nn.relu, abs])))
    assert (loaded.left.tolist(), loaded.right) == ([1, 1], [jax.nn.relu, abs])
    with pytest.raises(StateError, match=r"at '1' the group's state has a function"):
        given(Pair(two(1), jax.nn.relu), Holder(Pair(two(2), None)))


def test_an_object_that_can_be_called_is_not_taken_for_a_function():
    class Layer:
        weights = two(1)

        def __call__(self, x):
            return x @ self.weights

    with pytest.raises(StateError, match="holds a Layer at '1'"):
        CallerState(Holder(Pair(two(1), Layer()))).snapshot()


SCHEDULE = optax.linear_schedule(0.1, 0.01, 10)
OPTIMIZERS = {
    "masked": optax.multi_transform(
        {"on": optax.adam(0.1, mu_dtype=jnp.bfloat16), "off": optax.set_to_zero()},
        Named("on", "off"),
    ),
    "injected": optax.inject_hyperparams(optax.adamw)(SCHEDULE),
    "accumulating": optax.MultiSteps(optax.chain(optax.zero_nans(), optax.sgd(SCHEDULE, 0.9)), 2),
    "schedule-free": optax.contrib.schedule_free_sgd(0.1),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_joiner_goes_on_from_an_optax_state_without_compiling_anew(optimizer):
    traces = []

    @jax.jit
    def update(state):
        traces.append(None)
        params, optimizer_state = state
        updates, optimizer_state = optimizer.update(params, optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state

    def start(value):
        params = Named(two(value), jnp.asarray(float(value)))
        return params, optimizer.init(params)

    theirs = update(update(update(start(1))))
    expected, compiled = update(theirs), len(traces)
    assert described(update(given(theirs, Holder(start(2))))) == described(expected)
    assert len(traces) == compiled
