"""JAX's arrays and pytrees. gradnet never imports JAX itself: only the caller does."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradnet.tensors.layout import Array


def is_imported() -> bool:
    return bool(sys.modules.get("jax"))


def is_array(node: object) -> bool:
    return is_imported() and isinstance(node, sys.modules["jax"].Array)


def is_key(array: Any) -> bool:
    """Whether a JAX array holds typed random keys, which NumPy can't read."""
    dtypes = sys.modules["jax"].dtypes
    return bool(dtypes.issubdtype(array.dtype, dtypes.prng_key))


def to_numpy(array: Any) -> Array:
    return np.asarray(sys.modules["jax"].random.key_data(array) if is_key(array) else array)


def placer(example: Any) -> Callable[[Any], Any]:
    """A function that puts an array on the devices of `example`. It doesn't keep that alive."""
    # JAX is free to move an array that isn't committed, and would compile anew for one that is.
    sharding = example.sharding if is_array(example) and example.committed else None
    return partial(sys.modules["jax"].device_put, device=sharding)


def from_numpy(values: Array, example: Any, weak: bool = False) -> Any:
    """A `weak` array, as one made from a Python number, yields to the dtype of others in a sum."""
    jax = sys.modules["jax"]
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        raise ValueError(f"JAX would cut its {values.dtype} down; set jax_enable_x64 on all peers")
    if weak:
        values = jax.numpy.full(values.shape, values.dtype.type(0).item()).at[...].set(values)
    return placer(example)(values)


def key_from_numpy(data: Array, example: Any) -> Any:
    random = sys.modules["jax"].random
    generator = random.key_impl(example) if is_array(example) and is_key(example) else None
    return placer(example)(random.wrap_key_data(data, impl=generator))


def take_apart(node: object) -> tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]] | None:
    """The children of a registered pytree by name, and what makes another from such children."""
    if not is_imported() or node is None:
        return None
    util = sys.modules["jax"].tree_util
    pairs, structure = util.tree_flatten_with_path(node, is_leaf=lambda other: other is not node)
    if pairs and pairs[0][1] is node:
        return None
    children = {_name(path[0]): child for path, child in pairs}
    return children, partial(_put_together, structure)


def _put_together(structure: Any, children: dict[Any, Any]) -> Any:
    return structure.unflatten(children.values())


def _name(key: object) -> Any:
    """Each of JAX's kinds of key has one of these attributes."""
    return next((getattr(key, a) for a in ("name", "key", "idx") if hasattr(key, a)), str(key))
