"""Gradients and states come back in the receiver's own types, which never travel."""

import collections
import dataclasses
import functools
import gc
import itertools
import types
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pytest

import gradnet
from gradnet.errors import GradientError, LayoutError, StateError
from gradnet.peer.caller_state import CallerState
from gradnet.tensors.state import flatten_state, pack_state, unpack_state
from gradnet.tensors.tree import flatten, unflatten
from tests.tensors.aggregation import aggregate


class Moments(NamedTuple):
    mean: Any
    variance: Any


class Trace(NamedTuple):
    trace: Any


@dataclasses.dataclass
class Layer:
    weight: Any
    bias: Any = None


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Doubling:
    value: Any

    def __post_init__(self):
        object.__setattr__(self, "value", 2 * self.value)


class OwnMapping(Mapping):
    def __init__(self, content):
        self.content = dict(content)

    def __getitem__(self, key):
        return self.content[key]

    def __iter__(self):
        return iter(self.content)

    def __len__(self):
        return len(self.content)


class OwnList(list):
    pass


MAKERS = {
    "named tuple": lambda x: Moments(x, [Trace(-x)]),
    "dataclass": lambda x: Layer(Layer(x, 3 * x)),
    "frozen dataclass": lambda x: Doubling(value=x),
    "OrderedDict": lambda x: collections.OrderedDict(b=x, a=-x),
    "defaultdict": lambda x: collections.defaultdict(list, a=x),
    "UserDict": lambda x: collections.UserDict(a=x),
    "proxy": lambda x: types.MappingProxyType({"a": x}),
    "own mapping": lambda x: OwnMapping({"a": OwnMapping({0: x})}),
    "own list": lambda x: OwnList([x, Layer(x)]),
}
each_type = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def two(value):
    return np.full(2, value, np.float32)


def described(node):
    if dataclasses.is_dataclass(node):
        return type(node), [described(getattr(node, f.name)) for f in dataclasses.fields(node)]
    if isinstance(node, Mapping):
        factory = getattr(node, "default_factory", None)
        return type(node), factory, [(key, described(value)) for key, value in node.items()]
    if isinstance(node, list | tuple):
        return type(node), [described(item) for item in node]
    return node.tolist() if isinstance(node, np.ndarray) else node


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def given(theirs, receiver):
    """The state that `receiver` has after loading `theirs`. It must count as no drift."""
    donor, joiner = CallerState(Holder(theirs)), CallerState(receiver)
    joiner.load(donor.snapshot()[0])
    assert joiner.sketch() == donor.sketch()
    return receiver.state


@each_type
def test_gradients_come_back_in_the_callers_types(make):
    ours = make(two(3))
    result = aggregate({"a": make(two(1)), "b": ours})
    assert described(result.gradients) == described(make(two(2)))
    assert described(ours) == described(make(two(3)))


@each_type
def test_a_skeleton_keeps_no_array_alive(make):
    skeleton, leaves = flatten(make(two(1)))
    arrays = [weakref.ref(array) for array in leaves.values() if array is not None]
    del leaves
    gc.collect()
    assert skeleton
    assert [array() for array in arrays] == [None] * len(arrays)


@each_type
def test_a_late_joiner_gets_missed_results_in_its_own_types(coordinator, make):
    hub = coordinator()
    with gradnet.connect(hub.url) as first:
        first.aggregate(None, weight=0)
        for value in (2, 3, 4):
            first.aggregate(make(two(value)))
        with gradnet.connect(hub.url) as late:
            nothing, second = itertools.islice(late.missed(), 2)
            assert nothing.gradients_like(make(two(0))) is None
            assert described(second.gradients_like(make(two(0)))) == described(make(two(2)))
            with pytest.raises(LayoutError, match=r"the example (adds|lacks) '"):
                second.gradients_like({"other": two(0)})
            rest = [late.aggregate(make(two(0))), *late.missed()]
            assert described([r.gradients for r in rest]) == described(
                [make(two(n)) for n in (3, 4)]
            )


def test_a_dataclass_matches_another_peers_dict():
    result = aggregate({"a": {"bias": two(4), "weight": two(1)}, "b": Layer(two(3))})
    assert described(result.gradients) == described(Layer(two(2), two(2)))


def test_a_mapping_that_cannot_be_made_from_a_dict_comes_back_as_one(tmp_path):
    np.savez(tmp_path / "gradients.npz", w=two(1))
    with np.load(tmp_path / "gradients.npz") as gradients:
        assert described(aggregate({"a": gradients}).gradients) == described({"w": two(1)})


def test_a_field_that_does_not_fit_is_named():
    with pytest.raises(GradientError, match=r"'weight\.bias' is a str"):
        flatten(Layer(Layer(two(1), "relu")))


@each_type
def test_a_state_arrives_in_the_receivers_types(make):
    own = make(two(0))
    assert described(given(make(two(1)), Holder(own))) == described(make(two(1)))
    assert described(own) == described(make(two(0)))


def test_the_types_are_the_receivers_and_their_names_do_not_travel():
    twin = collections.namedtuple("Twin", "variance mean")
    state = given(Moments(1, 2), Holder(twin(0, 0)))
    assert (type(state), state.mean, state.variance) == (twin, 1, 2)
    assert b"Moments" not in CallerState(Holder(Moments(1, 2))).snapshot()[0].tobytes()


def test_a_dataclass_and_a_dict_of_the_same_names_stand_for_each_other():
    assert given(Layer(1, 2), Holder({"weight": 0, "bias": 0})) == {"weight": 1, "bias": 2}
    assert given({"bias": 2, "weight": 1}, Holder(Layer(0))) == Layer(1, 2)


def test_items_that_the_receiver_lacks_take_the_type_of_its_others():
    theirs = {"list": [Trace(1), Trace(2)], "dict": {"a": Layer(1), "b": Layer(2)}}
    own = {"list": [Trace(0)], "dict": {"c": Layer(0)}}
    assert described(given(theirs, Holder(own))) == described(theirs)


@pytest.mark.parametrize(
    ("theirs", "own", "words"),
    [
        (Moments(1, 2), Trace(0), "a named tuple (mean, variance), and this peer's has a Trace (t"),
        ((1, 2), Moments(0, 0), "a tuple of 2, and this peer's has a Moments (mean, variance)"),
        (Layer(1), Doubling(value=0), "(weight, bias), and this peer's has a Doubling (value)"),
        (Layer(1), None, "none whose type it could take; give state_dict() its whole structure"),
        (Trace(1), None, "none whose type it could take; give state_dict() its whole structure"),
    ],
)
def test_a_mismatch_names_the_place_and_both_sides(theirs, own, words):
    with pytest.raises(StateError, match=r"at 'optimizer\.0' the group's state has") as caught:
        given({"optimizer": [theirs]}, Holder({"optimizer": [own]}))
    assert words in str(caught.value)


def test_a_receiver_may_give_a_named_tuple_its_type_itself():
    class Lazy(Holder):
        def state_dict(self):
            return self.state._replace()  # It fails until there is a state.

        def load_state_dict(self, state):
            self.state = Moments(*state)

    assert described(given(Moments(1, 2), Lazy(None))) == described(Moments(1, 2))


def test_drift_is_named_by_its_fields():
    state = CallerState(Holder(Layer(Moments(two(1), None))))
    state.sketch()
    assert state.entries == ["weight.mean"]


def test_nothing_that_stems_from_the_peers_own_values_comes_back():
    @dataclasses.dataclass
    class Derived:
        w: np.ndarray

        def __post_init__(self):
            self.first = self.w[0]

        @functools.cached_property
        def total(self):
            return self.w.sum()

    own = Derived(np.ones(2))
    assert own.total == 2
    result = unflatten(flatten(own)[0], lambda _: np.full(2, 5.0))
    assert (result.total, hasattr(result, "first")) == (10, False)


def test_a_tuple_that_takes_its_items_one_by_one_is_not_nested():
    class Layers(tuple):
        def __new__(cls, *items):
            return super().__new__(cls, items)

    (item,) = unflatten(flatten(Layers(np.ones(2)))[0], lambda _: np.full(2, 5.0))
    assert item.tolist() == [5, 5]


@pytest.mark.parametrize("added", [{"loss": 0.5, "step": 3}, collections.Counter(a=1)], ids=len)
def test_an_added_item_takes_no_type_from_an_unlike_neighbour(added):
    for own in (dataclasses.make_dataclass("P", ["w"])(1), collections.OrderedDict(w=1)):
        packed = pack_state(flatten_state({"own": own, "added": added}))
        arrived = unpack_state(packed, {"own": own})["added"]
        assert (type(arrived), arrived) == (type(added), added)
