"""A compacted layout is the layout that it was made from."""

import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from gradnet.tensors.compaction import LayoutCompactor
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
def test_every_layout_comes_back_whatever_was_compacted_after_it(given_layouts):
    compactor = LayoutCompactor()
    for layout, compacted in [(layout, compactor.compact(layout)) for layout in given_layouts]:
        assert compacted == layout == compacted.expanded()
        assert vars(layout) == {name: getattr(compacted, name) for name in vars(layout)}


def test_shapes_that_never_repeat_do_not_pile_up():
    compactor = LayoutCompactor()
    tracemalloc.start()
    try:
        for size in range(200):
            compactor.compact(Layout(TensorSpec((n,), "l", "float32", (size,)) for n in range(50)))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 500_000  # The 10,000 specs would take over 2 MB.
