"""Between a caller's nested containers and a flat list of arrays."""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradnet.errors import GradientError
from gradnet.settings.limits import CEILING, MAX_KEY_LENGTH, MAX_NESTING
from gradnet.tensors import jax_types
from gradnet.tensors.containers import Children, Container, take_apart
from gradnet.tensors.layout import Array, Layout, TensorSpec, TreePath, gradient_dtype, name_of

Tree = Any
"""An array or `None`, or containers of trees: mappings, lists, tuples, dataclasses, pytrees."""

_Leaves = dict[TensorSpec, Array | None]

_LETTERS = {"mapping": "d", "record": "d", "list": "l", "tuple": "t", "named tuple": "t"}


class NonGradient:
    """Marks a leaf that is no gradient, like a model's buffer. It comes back as a plain array."""

    def __init__(self, array: Array | None) -> None:
        self.array = array


def flatten(tree: Tree) -> tuple[Tree, _Leaves]:
    """Check `tree`. Return its skeleton, with paths for leaves, and its arrays, not copied."""
    leaves: _Leaves = {}
    skeleton = _visit(tree, (), "", leaves)
    if not leaves:
        raise GradientError("the gradients hold no tensor")
    return skeleton, leaves


def outline_of(tree: Tree) -> tuple[Hashable, list[Array | None]] | None:
    """A key that stands for the skeleton and specs of `flatten(tree)`, and its arrays in order.

    This checks nothing, and takes a fraction of the time. `None` if the tree holds anything but
    plain dicts, lists, tuples, arrays, `NonGradient` and `None`.
    """
    outline: list[object] = []
    arrays: list[Array | None] = []
    return (tuple(outline), arrays) if _trace([tree], 0, outline, arrays) else None


def unflatten(skeleton: Tree, leaf: Callable[[TreePath], Array | None]) -> Tree:
    """The tree that has `leaf(path)` at each leaf of `skeleton`."""
    if type(skeleton) is _Leaf:
        array = leaf(skeleton.path)
        return skeleton.zeros() if array is None and skeleton.zeros else array
    if isinstance(skeleton, dict):
        return {key: unflatten(node, leaf) for key, node in skeleton.items()}
    if isinstance(skeleton, _Typed):
        content = unflatten(skeleton.content, leaf)
        return None if content is None else skeleton.convert(content)
    return type(skeleton)([unflatten(node, leaf) for node in skeleton])


def skeleton_of(layout: Layout) -> Tree:
    """The skeleton that `layout` describes, for a peer that has handed in nothing of its own."""

    def build(specs: list[TensorSpec], depth: int) -> Tree:
        if len(specs[0].path) == depth:
            return _Leaf(specs[0].path)
        groups: dict[str | int, list[TensorSpec]] = {}
        for spec in specs:
            groups.setdefault(spec.path[depth], []).append(spec)
        children = {key: build(group, depth + 1) for key, group in groups.items()}
        container = specs[0].containers[depth]
        # A layout omits empty containers, and the items after one must keep their indices.
        if container == "d" or list(children) != list(range(len(children))):
            return children
        return list(children.values()) if container == "l" else tuple(children.values())

    return build(list(layout.specs), 0)


def _visit(node: Tree, path: TreePath, containers: str, leaves: _Leaves) -> Tree:
    # Not a closure: one that calls itself is a cycle, and would keep the caller's arrays alive.
    if len(path) > MAX_NESTING:
        raise GradientError(f"the gradients are nested more than {MAX_NESTING} deep")
    if len(leaves) == CEILING.max_tensors:
        raise GradientError(f"the gradients hold more than {CEILING.max_tensors} tensors")
    if type(node) is np.ndarray and (dtype := gradient_dtype(node.dtype)):  # Nearly every node.
        leaves[TensorSpec(path, containers, dtype, node.shape)] = node
    elif type(node) is dict:
        inner = containers + "d"
        return {k: _visit(v, (*path, _key(k, path, node)), inner, leaves) for k, v in node.items()}
    elif type(node) in (list, tuple):
        inner = containers + ("l" if isinstance(node, list) else "t")
        return type(node)([_visit(v, (*path, i), inner, leaves) for i, v in enumerate(node)])
    elif jax_types.is_array(node) or (_is_leaf(node) and jax_types.is_float0(node)):
        return _visit_jax_array(node, path, containers, leaves)
    elif not _is_leaf(node) and (container := take_apart(node)):
        return _Typed(_visit_items(container, path, containers, leaves), container.like)
    else:
        if non_gradient := isinstance(node, NonGradient):
            node = node.array
        array = None if node is None else _array(node, path)
        kind = (None, ()) if array is None else (gradient_dtype(array.dtype), array.shape)
        leaves[TensorSpec(path, containers, *kind, non_gradient)] = array
    return _Leaf(path)


def _trace(
    nodes: Iterable[Tree], depth: int, outline: list[object], arrays: list[Array | None]
) -> bool:
    if depth > MAX_NESTING or len(arrays) > CEILING.max_tensors:
        return False
    for node in nodes:
        if (kind := type(node)) is NonGradient:
            outline.append(kind)
            node, kind = node.array, type(node.array)
        if kind is np.ndarray and (dtype := gradient_dtype(node.dtype)):
            outline.append((dtype, node.shape))
            arrays.append(node)
        elif node is None:
            outline.append(None)
            arrays.append(None)
        # Other keys may equal these, as `True` equals 1, yet must come back as they were given.
        elif kind is dict and {str, int}.issuperset(map(type, node)):
            outline.append((kind, *node))
            if not _trace(node.values(), depth + 1, outline, arrays):
                return False
        elif kind is list or kind is tuple:
            outline.append((kind, len(node)))
            if not _trace(node, depth + 1, outline, arrays):
                return False
        else:
            return False
    return True


def _is_leaf(node: Tree) -> bool:
    if node is None or type(node) is NonGradient:
        return True
    return hasattr(type(node), "__array__") and not jax_types.take_apart(node)


def _visit_jax_array(node: Any, path: TreePath, containers: str, leaves: _Leaves) -> Tree:
    values = _read(node, path)
    discrete = values.dtype.name.startswith(("int", "uint", "bool"))
    # A leaf without a gradient has float0 from `jax.grad`, or zeros of its dtype from `zeros_like`.
    if jax_types.is_float0(values) or (discrete and not values.any()):
        leaves[TensorSpec(path, containers, None, ())] = None
        return _Leaf(path, jax_types.zeros_maker(node))
    content = _visit(jax_types.to_reals(values), path, containers, leaves)
    return _Typed(content, jax_types.from_reals(node))


def _visit_items(node: Container, path: TreePath, containers: str, leaves: _Leaves) -> Children:
    inner = containers + _LETTERS[node.kind]
    items = node.items
    # A named tuple goes by place, so that it matches another peer's plain one.
    names = [_key(key, path, items) for key in items] if inner[-1] == "d" else range(len(items))
    return {
        key: _visit(item, (*path, name), inner, leaves)
        for name, (key, item) in zip(names, items.items(), strict=True)
    }


@dataclass(slots=True)
class _Leaf:
    path: TreePath
    zeros: Callable[[], Any] | None = None
    """Makes what the caller gets in place of `None`."""


class _Typed(NamedTuple):
    """A part of a skeleton that `convert` turns from a dict or an array into the caller's type."""

    content: Tree
    convert: Callable[[Any], Any]


def _key(key: object, path: TreePath, siblings: Collection[object] = ()) -> str | int:
    if isinstance(key, str):
        if len(key) > MAX_KEY_LENGTH:
            raise GradientError(f"key {key[:40]!r}... has more than {MAX_KEY_LENGTH} characters")
        if not key.isascii() and any("\ud800" <= letter <= "\udfff" for letter in key):
            raise GradientError(f"key {key!r} in {name_of(path)!r} is not valid Unicode")
        return str.__str__(key)
    if isinstance(key, int | np.integer) and abs(int(key)) < 2**63:
        return int(key)
    if isinstance(key, tuple):  # As in a nested dict that was flattened. It travels as its text.
        text = repr(tuple(_key(part, path) for part in key))
        if text in siblings:
            raise GradientError(f"key {text} in {name_of(path)!r} is there as a string too")
        return _key(text, path)
    raise GradientError(
        f"key {key!r} in {name_of(path)!r} must be a string or an integer, or a tuple of those"
    )


def _read(leaf: object, path: TreePath) -> Array:
    if not isinstance(leaf, float) and not hasattr(leaf, "__array__"):
        raise GradientError(f"tensor {name_of(path)!r} is a {type(leaf).__name__}, not an array")
    try:
        array = jax_types.to_numpy(leaf)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    except (TypeError, ValueError, RuntimeError, MemoryError) as error:
        raise GradientError(f"tensor {name_of(path)!r} can't be read: {error}") from error


def _array(leaf: object, path: TreePath) -> Array:
    array = _read(leaf, path)
    if not gradient_dtype(array.dtype):
        raise GradientError(
            f"tensor {name_of(path)!r} has dtype {array.dtype}; "
            "gradients must be float16, bfloat16, float32 or float64"
        )
    return array
