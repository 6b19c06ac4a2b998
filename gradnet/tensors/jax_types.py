"""JAX's arrays and pytrees. gradnet never imports JAX itself: only the caller does."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradnet.tensors.layout import Array

FLOAT0 = np.dtype([("float0", np.void, 0)])
"""The dtype of the gradient that JAX gives an integer, a boolean or a random key."""


def is_imported() -> bool:
    return bool(sys.modules.get("jax"))


def is_array(node: object) -> bool:
    return is_imported() and isinstance(node, sys.modules["jax"].Array)


def is_key(array: Any) -> bool:
    """Whether a JAX array holds typed random keys, which NumPy can't read."""
    dtypes = sys.modules["jax"].dtypes
    return bool(dtypes.issubdtype(array.dtype, dtypes.prng_key))


def is_float0(node: object) -> bool:
    return isinstance(dtype := getattr(node, "dtype", None), np.dtype) and dtype == FLOAT0


def to_numpy(array: Any) -> Array:
    if is_array(array) and is_key(array):
        array = sys.modules["jax"].random.key_data(array)
    return np.asarray(array)


def to_reals(values: Array) -> Array:
    """Complex values as pairs of reals, along one more axis. Any others stay as they are."""
    return values[..., None].view(values.real.dtype) if values.dtype.kind == "c" else values


def from_reals(example: Any) -> Callable[[Array], Any]:
    """Undoes `to_reals`, into an array like `example`. The function doesn't keep that alive."""
    put = partial(_put, sharding=_sharding(example), weak=example.weak_type)
    if example.dtype.kind != "c":
        return put
    return lambda pairs: put(pairs.view(np.result_type(pairs, np.complex64))[..., 0])


def zeros_maker(example: Any) -> Callable[[], Any]:
    """A function that makes zeros like `example`. It doesn't keep that alive."""
    if is_float0(example):
        return partial(np.zeros, example.shape, FLOAT0)
    zeros = sys.modules["jax"].numpy.zeros
    return partial(zeros, example.shape, example.dtype, device=_sharding(example))


def from_numpy(values: Array, example: Any, weak: bool = False) -> Any:
    """A `weak` array, as one made from a Python number, yields to the dtype of others in a sum."""
    jax = sys.modules["jax"]
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        raise ValueError(f"JAX would cut its {values.dtype} down; set jax_enable_x64 on all peers")
    return _put(values, _sharding(example), weak)


def key_from_numpy(data: Array, example: Any) -> Any:
    random = sys.modules["jax"].random
    generator = random.key_impl(example) if is_array(example) and is_key(example) else None
    return _put(random.wrap_key_data(data, impl=generator), _sharding(example))


def _sharding(example: Any) -> Any:
    # JAX is free to move an array that isn't committed, and would compile anew for one that is.
    return example.sharding if is_array(example) and example.committed else None


def _put(values: Any, sharding: Any, weak: bool = False) -> Any:
    jax = sys.modules["jax"]
    if weak:
        zeros = jax.numpy.full(values.shape, values.dtype.type(0).item())
        if zeros.dtype == values.dtype:
            values = zeros.at[...].set(values)
    return jax.device_put(values, sharding)


def take_apart(node: object) -> tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]] | None:
    """The children of a registered pytree by name, and what makes another from such children."""
    if not is_imported() or node is None:
        return None
    util = sys.modules["jax"].tree_util
    pairs, structure = util.tree_flatten_with_path(node, is_leaf=lambda other: other is not node)
    if pairs and pairs[0][1] is node:
        return None
    children = {_name(path[0]): child for path, child in pairs}
    if len(children) < len(pairs):  # JAX doesn't ask that the names differ.
        children = {place: child for place, (_, child) in enumerate(pairs)}
    return children, partial(_put_together, structure)


def _put_together(structure: Any, children: dict[Any, Any]) -> Any:
    return structure.unflatten(children.values())


def _name(key: object) -> Any:
    """Each of JAX's kinds of key has one of these attributes."""
    return next((getattr(key, a) for a in ("name", "key", "idx") if hasattr(key, a)), str(key))
