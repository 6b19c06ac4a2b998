"""Callers' trees, their layouts, and what is refused."""

import weakref
from collections import namedtuple
from enum import StrEnum

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gradnet.errors import GradientError, LayoutError
from gradnet.protocol.messages import Plan
from gradnet.protocol.wire import Decoder, Encoder
from gradnet.tensors.packing import Packed
from gradnet.tensors.tree import NonGradient, skeleton_of, unflatten
from tests.tensors.aggregation import aggregate
from tests.tensors.strategies import dtypes, generators, small_shapes, values

ONE = np.ones(1, np.float32)
keys = st.text(max_size=2) | st.integers(-3, 20)
trees = st.recursive(
    st.builds(values, generators, dtypes, small_shapes, st.just("any")) | st.none(),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.lists(inner, min_size=1, max_size=3).map(tuple)
        | st.dictionaries(keys, inner, min_size=1, max_size=3)
    ),
    max_leaves=6,
)


def layout_of(tree):
    return Packed.from_tree(tree)[0].layout


def comparable(tree):
    if isinstance(tree, dict):
        return {key: comparable(node) for key, node in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree), [comparable(node) for node in tree]
    return None if tree is None else (tree.dtype, tree.shape, tree.tobytes())


@settings(max_examples=60)
@given(trees)
@example(namedtuple("Layer", "weights rest")(ONE, [{}, (), ONE]))
def test_a_lone_peer_gets_its_own_tree_back(tree):
    assert comparable(aggregate({"a": tree}).gradients) == comparable(tree)


@settings(max_examples=60)
@given(trees, st.integers(1, 50))
def test_the_layout_and_the_bytes_in_any_pieces_are_enough_to_rebuild_a_tree(tree, piece):
    packed, _ = Packed.from_tree(tree)
    layout = Decoder().decode(Encoder().encode(Plan(1, 1, packed.layout, ()))).layout
    pieces = [packed.read(layout, at, at + piece) for at in range(0, layout.nbytes, piece)]
    views = layout.views(np.frombuffer(b"".join(pieces), np.uint8))
    rebuilt = unflatten(skeleton_of(layout), dict(zip(layout.paths, views, strict=True)).get)
    assert comparable(rebuilt) == comparable(tree)


def test_items_after_an_empty_container_keep_their_indices_in_a_rebuilt_tree():
    skeleton = skeleton_of(layout_of([(ONE, ONE), (), [ONE]]))
    assert unflatten(skeleton, lambda path: path) == {0: ((0, 0), (0, 1)), 2: [(2, 0)]}


def test_tuples_may_be_keys():
    result = aggregate({"a": {("w", np.int64(1)): ONE}, "b": {("w", 1): 3 * ONE}})
    assert result.gradients == {("w", 1): 2}


def test_peers_may_order_their_keys_differently_and_each_keeps_its_own_order():
    result = aggregate({"a": {"x": ONE, "y": 2 * ONE}, "b": {"y": 4 * ONE, "x": ONE}})
    assert [(key, value[0]) for key, value in result.gradients.items()] == [("y", 3), ("x", 1)]


@pytest.mark.parametrize(
    "leaf", [2.5, np.float32(2.5), np.array(2.5, ">f4"), np.broadcast_to(2.5, (2, 3))]
)
def test_scalars_foreign_byte_orders_and_read_only_views_are_accepted(leaf):
    gradients = aggregate({"a": leaf}).gradients
    assert gradients.shape == np.shape(leaf)
    assert (gradients == 2.5).all()


def test_the_input_is_unchanged_and_the_result_is_the_callers_to_change():
    gradient = np.array([3.0, 4.0])
    aggregate({"a": gradient}, gradient_clipping=1).gradients[:] = 0
    assert gradient.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        *(({"w": np.ones(1, bad)}, f"'w' has dtype {bad}") for bad in ("int32", "bool", "object")),
        ({"w": [np.ones(1, "complex64")]}, "'w.0' has dtype complex64"),
        ({"w": "text"}, "'w' is a str"),
        ([1, 2], "'0' is a int"),
        ({1.5: ONE}, "must be a string or an integer"),
        ({2**70: ONE}, "must be a string or an integer"),
        ({("w", 1.5): ONE}, "must be a string or an integer"),
        ({("w", 1): ONE, "('w', 1)": ONE}, "is there as a string too"),
        ({"\udcff": ONE}, "not valid Unicode"),
        ({"w": {}}, "no tensor"),
    ],
)
def test_what_is_not_a_tree_of_floats_is_refused_by_name(tree, words):
    with pytest.raises(GradientError, match=words):
        Packed.from_tree(tree)


def test_a_tree_is_not_mistaken_for_a_similar_one_that_was_handed_in_before():
    key = StrEnum("Key", "w").w
    similar = [
        *({name: ONE} for name in (1, True, "1", "w", key)),
        *({"w": leaf} for leaf in (None, np.ones(1), ONE[None], [ONE], (ONE,), {0: ONE})),
        *({a: ONE, b: 2 * ONE} for a, b in ("xy", "yx")),
        *([[ONE], ONE], [[ONE, ONE]], [[], ONE, ONE]),
    ]
    for tree in 2 * similar:
        assert repr(aggregate({"a": tree}).gradients) == repr(tree)
        assert layout_of([tree, ONE]) != layout_of([tree, NonGradient(ONE)])
    layout_of({1: ONE})
    with pytest.raises(GradientError, match="must be a string or an integer"):
        layout_of({1.0: ONE})


def test_a_known_structure_gives_the_new_values_and_keeps_no_array_alive():
    for value in (1.0, 2.0):
        tree = {"b": np.full(2, value), "a": np.full((2, 2), -value).T}
        packed, alive = Packed.from_tree(tree)[0], weakref.ref(tree["b"])
        assert packed.read(packed.layout, 0, 48) == np.array([-value] * 4 + [value] * 2).tobytes()
        del tree, packed
        assert alive() is None


def test_a_tree_that_holds_itself_is_refused():
    tree = []
    tree.append(tree)
    with pytest.raises(GradientError, match="nested more than"):
        Packed.from_tree(tree)


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        ({"w": np.ones((1, 1), np.float32)}, "'w' has shape (1, 1) on this peer, but (1,) in"),
        ({"w": np.ones(1)}, "'w' has dtype float64 on this peer, but float32 in"),
        ({"w": NonGradient(ONE)}, "'w' has non_gradient True on this peer"),
        ({"v": ONE}, "lacks 'w' and adds 'v'"),
        (dict.fromkeys("wabcde", ONE), "adds 'a', 'b', 'c' and 2 more"),
        (ONE, "lacks 'w' and adds 'gradient'"),
    ],
)
def test_a_clash_of_layouts_names_the_tensor_and_both_sides(theirs, words):
    with pytest.raises(LayoutError) as caught:
        layout_of({"w": ONE}).union(layout_of(theirs))
    assert words in str(caught.value)


def test_layouts_fill_in_each_others_gaps_in_either_order():
    first, second = layout_of([ONE, None, None]), layout_of([None, np.ones(2), None])
    assert first.union(second) == second.union(first) == layout_of([ONE, np.ones(2), None])
