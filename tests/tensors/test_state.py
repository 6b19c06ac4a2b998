"""A state comes back from its bytes as it was, and its sketch tells rounding from drift."""

import collections

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from gradnet.errors import StateError
from gradnet.settings.models import BackwardPassConfig
from gradnet.tensors.sketch import first_difference, sketch_of
from gradnet.tensors.state import flatten_state, pack_state, unpack_state

TOLERANCE = BackwardPassConfig().drift_tolerance
FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]

dtypes = hnp.boolean_dtypes() | hnp.integer_dtypes() | hnp.floating_dtypes()
dtypes |= hnp.complex_number_dtypes() | hnp.byte_string_dtypes() | hnp.unicode_string_dtypes()
arrays = hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
texts = st.text(st.characters(codec=None), max_size=4) | st.just("\udc80")
plain = st.none() | st.booleans() | st.integers(-(2**130), 2**130) | texts | st.binary(max_size=4)
keys = plain | st.tuples(plain, plain) | st.floats(allow_nan=False)
states = st.recursive(
    plain | st.floats() | arrays | arrays.map(np.transpose) | dtypes.flatmap(hnp.from_dtype),
    lambda items: (
        st.lists(items, max_size=3)
        | st.tuples(items, items)
        | st.dictionaries(keys, items, max_size=3)
        | st.dictionaries(keys, items, max_size=3).map(collections.OrderedDict)
    ),
    max_leaves=8,
)


@st.composite
def tensors(draw):
    dtype, random = draw(st.sampled_from(FLOATS)), np.random.default_rng(draw(st.integers(0, 999)))
    size = draw(st.sampled_from([1, 2, 50, 8191, 8192, 20_000]))
    scale = 1.0 if dtype is np.float16 else draw(st.sampled_from([1e-12, 1.0, 1e6]))
    return (random.standard_normal(size) * scale).astype(dtype), random


def through_bytes(state):
    return unpack_state(pack_state(flatten_state(state)))


def described(node):
    """Equal for two states only if types, order and bits are."""
    if isinstance(node, dict):
        return type(node), [(described(key), described(value)) for key, value in node.items()]
    if isinstance(node, list | tuple):
        return type(node), [described(item) for item in node]
    if isinstance(node, np.ndarray | np.generic | float):
        array = np.asarray(node)
        return type(node), array.dtype, array.shape, array.tobytes()
    return type(node), node


def differ(ours, theirs):
    (_, rigid, values, _), (_, other_rigid, other_values, _) = (
        sketch_of(flatten_state(state)) for state in (ours, theirs)
    )
    return rigid != other_rigid or first_difference(values, other_values, TOLERANCE) is not None


@given(states)
def test_a_state_comes_back_with_its_types_and_bits_and_sketch(state):
    back = through_bytes(state)
    assert described(back) == described(state)
    assert sketch_of(flatten_state(back)) == sketch_of(flatten_state(state))
    assert not differ(state, back)


def test_tensors_come_back_as_tensors():
    torch = pytest.importorskip("torch")
    kinds = [torch.bfloat16, torch.float16, torch.int64, torch.bool, torch.complex64]
    state = [torch.arange(6).reshape(2, 3).T.to(kind).conj() for kind in kinds]
    state += [torch.tensor(1.5, dtype=torch.bfloat16), torch.nn.Parameter(torch.ones(0, 2))]
    torch.testing.assert_close(through_bytes(state), state, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_narrow_dtypes_come_back_and_their_drift_is_found(name):
    values = np.arange(4).astype(getattr(ml_dtypes, name))
    assert described(through_bytes(values)) == described(values)
    assert not differ(values, values.copy())
    assert differ(values, values[::-1])


def test_a_complex_number_comes_back_as_one():
    assert described(through_bytes([1 - 2j])) == described([1 - 2j])


def test_a_snapshot_stays_as_it_was_when_the_state_moves_on():
    state = {"w": np.zeros(3)}
    packed = pack_state(flatten_state(state))
    state["w"] += 1
    assert not unpack_state(packed)["w"].any()


@pytest.mark.parametrize(
    "value", [print, {1}, np.array([None]), np.zeros(1, "i4,i4"), np.datetime64("2020")]
)
def test_what_would_need_pickle_is_refused_by_name(value):
    with pytest.raises(StateError, match=r"at 'a\.0'"):
        flatten_state({"a": [value]})


def test_a_state_that_holds_itself_is_refused():
    state = []
    state.append(state)
    with pytest.raises(StateError, match="nested"):
        flatten_state(state)


@given(tensors())
def test_a_unit_in_the_last_place_is_no_drift(case):
    values, random = case
    bits = values.view(f"u{values.itemsize}")
    # Arithmetic on 16 bits is done in 32, so machines seldom round those differently.
    share = 0.1 if values.itemsize == 2 else 1.0
    rounded = (bits + (random.random(len(bits)) < share)).view(values.dtype)
    assert not differ({"w": values}, {"w": rounded})


def test_drift_at_the_far_end_of_a_long_tensor_is_found():
    values = np.ones(1_200_000, np.float32)
    assert differ(values, np.append(values[:-1], np.float32(5)))


def test_complex_values_may_round_too():
    values = np.full(9, 1 + 2j, np.complex64)
    assert not differ(values, values * np.float32(1 + 1e-7))
    assert differ(values, values.conj())


@given(tensors(), st.sampled_from(["one value", "noise", "shift", "periodic"]))
def test_a_change_well_beyond_the_tolerance_is_drift(case, kind):
    values, random = case
    places = np.arange(len(values))
    change = {
        "one value": places == random.integers(len(values)),
        "noise": random.standard_normal(len(values)),
        "shift": np.ones(len(values)),
        "periodic": (places % 8191 == 0) * (-1.0) ** (places // 8191),
    }[kind].astype(np.float64)
    share = 30 * TOLERANCE * (100 if values.itemsize == 2 else 1)
    change *= share * np.linalg.norm(values.astype(np.float64)) / np.linalg.norm(change)
    assert differ({"w": values}, {"w": (values + change).astype(values.dtype)})


@given(tensors(), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_one_non_finite_value_is_drift_unless_both_have_it(case, value):
    values, random = case
    other = values.copy()
    other[random.integers(len(values))] = value
    assert differ(values, other)
    assert not differ(other, other.copy())


def test_drift_behind_a_mask_or_next_to_a_large_tensor_is_found_and_named():
    ours = {"large": np.full(9, 1e9), "mask": np.array([-np.inf, 1e-6])}
    theirs = ours | {"mask": np.array([-np.inf, 2e-6])}
    (*_, values, names), (*_, other_values, _) = map(sketch_of, map(flatten_state, [ours, theirs]))
    assert names[first_difference(values, other_values, TOLERANCE)] == "mask"


@pytest.mark.parametrize(
    "other",
    [{"n": 2}, {"n": "1"}, {"m": 1}, {"w": np.ones(2, "f4")}, {"w": np.ones((1, 2))}, {"i": 0.0}],
)
def test_what_cannot_be_rounded_must_be_equal(other):
    state = {"n": 1, "w": np.ones(2), "i": np.arange(2)}
    assert differ(state, state | other)


def test_the_order_in_which_a_dict_was_filled_is_no_difference():
    state = {"a": np.ones(2), "b": {"n": 1, "x": 0.5}}
    other = {"b": {"x": 0.5, "n": 1}, "a": np.ones(2)}
    assert sketch_of(flatten_state(state)) == sketch_of(flatten_state(other))
