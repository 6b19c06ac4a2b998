"""Gradients for property tests."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from gradnet.tensors.layout import DTYPE_NAMES, dtype_named

DTYPES = {name: dtype_named(name) for name in DTYPE_NAMES}
dtypes = st.sampled_from(list(DTYPES.values()))
small_shapes = st.lists(st.sampled_from([2, 3, 1, 0]), max_size=3).map(tuple)
generators = st.integers(0, 2**32).map(np.random.default_rng)

MEMORY_ORDERS = [
    lambda array: array,
    lambda array: array.copy(order="F"),
    lambda array: np.flip(np.flip(array).copy()),
    lambda array: np.stack([array, array], axis=-1)[..., 0],
]
MAGNITUDES = ["ordinary", "any", "tiny", "huge", "extreme"]


def values(rng, dtype, shape, magnitude):
    """A finite array in a random memory order."""
    info = ml_dtypes.finfo(dtype)
    least, most = float(info.smallest_subnormal), float(info.max)
    match magnitude:
        case "ordinary":
            drawn = rng.normal(size=shape)
        case "any":
            drawn = np.exp2(rng.uniform(np.log2(least), info.maxexp - 1, shape))
        case "tiny":
            drawn = least * rng.integers(0, 1000, shape)
        case "huge":
            drawn = most * rng.uniform(0.25, 1, shape)
        case "extreme":
            drawn = rng.choice([0, least, most, most], shape)
    array = np.asarray(drawn * rng.choice([-1, 1], shape)).astype(dtype)
    return MEMORY_ORDERS[rng.integers(len(MEMORY_ORDERS))](array)


@st.composite
def groups(draw, shapes=small_shapes, magnitudes=MAGNITUDES):
    """The trees of one to five peers, by name. All but the first may lack a tensor."""
    rng, names = draw(generators), "abcde"[: draw(st.integers(1, 5))]
    tensors = st.lists(
        st.tuples(dtypes, shapes, st.sampled_from(magnitudes)), min_size=1, max_size=3
    )
    specs = draw(tensors)
    return {
        name: [None if name != "a" and rng.random() < 0.1 else values(rng, *spec) for spec in specs]
        for name in names
    }


def weights_of(names):
    """Weights by name. The first is positive."""
    positive = st.integers(1, 1000).map(float) | st.floats(1e-100, 1e100)
    return st.fixed_dictionaries(
        {name: positive if name == "a" else positive | st.just(0.0) for name in names}
    )
