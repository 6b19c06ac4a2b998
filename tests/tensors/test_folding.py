"""A folded layout is the layout that it was made from."""

import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from gradnet.tensors.folding import Shelf
from gradnet.tensors.layout import Layout, TensorSpec

kinds = st.tuples(st.sampled_from(["float32", "float16"]), st.tuples(st.integers(0, 3)))
tensors = st.tuples(st.sampled_from("dl"), kinds | st.just((None, ())), st.booleans())
layouts = st.dictionaries(st.sampled_from([0, 1, "a", "b"]), tensors, min_size=1).map(
    lambda found: Layout(
        TensorSpec((key,), container, *kind, non_gradient)
        for key, (container, kind, non_gradient) in found.items()
    )
)


@given(st.lists(layouts, max_size=30))
def test_every_layout_comes_back_whatever_was_folded_after_it(given_layouts):
    shelf = Shelf()
    for layout, folded in [(layout, shelf.fold(layout)) for layout in given_layouts]:
        assert folded == layout == folded.unfolded()
        assert vars(layout) == {name: getattr(folded, name) for name in vars(layout)}


def test_shapes_that_never_repeat_do_not_pile_up():
    shelf = Shelf()
    tracemalloc.start()
    try:
        for size in range(200):
            shelf.fold(Layout(TensorSpec((n,), "l", "float32", (size,)) for n in range(50)))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 500_000  # The 10,000 specs would take over 2 MB.
