"""Between a caller's nested containers and a flat list of arrays."""

from collections.abc import Callable, Hashable, Iterable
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
        return leaf(skeleton.path)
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
        if container == "d":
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
        return {k: _visit(v, (*path, _key(k, path)), inner, leaves) for k, v in node.items()}
    elif type(node) in (list, tuple):
        inner = containers + ("l" if isinstance(node, list) else "t")
        return type(node)([_visit(v, (*path, i), inner, leaves) for i, v in enumerate(node)])
    elif jax_types.is_array(node):
        return _Typed(_visit(_array(node, path), path, containers, leaves), jax_types.placer(node))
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
    return node is None or type(node) is NonGradient or hasattr(type(node), "__array__")


def _visit_items(node: Container, path: TreePath, containers: str, leaves: _Leaves) -> Children:
    inner = containers + _LETTERS[node.kind]
    return {  # A named tuple goes by place, so that it matches another peer's plain one.
        key: _visit(item, (*path, _key(key, path) if inner[-1] == "d" else place), inner, leaves)
        for place, (key, item) in enumerate(node.items.items())
    }


@dataclass(slots=True)
class _Leaf:
    path: TreePath


class _Typed(NamedTuple):
    """A part of a skeleton that `convert` turns from a dict or an array into the caller's type."""

    content: Tree
    convert: Callable[[Any], Any]


def _key(key: object, path: TreePath) -> str | int:
    if isinstance(key, str):
        if len(key) > MAX_KEY_LENGTH:
            raise GradientError(f"key {key[:40]!r}... has more than {MAX_KEY_LENGTH} characters")
        if not key.isascii() and any("\ud800" <= letter <= "\udfff" for letter in key):
            raise GradientError(f"key {key!r} in {name_of(path)!r} is not valid Unicode")
        return str.__str__(key)
    if isinstance(key, int | np.integer) and abs(int(key)) < 2**63:
        return int(key)
    raise GradientError(f"key {key!r} in {name_of(path)!r} must be a string or an integer")


def _array(leaf: object, path: TreePath) -> Array:
    if not isinstance(leaf, float) and not hasattr(leaf, "__array__"):
        raise GradientError(f"tensor {name_of(path)!r} is a {type(leaf).__name__}, not an array")
    try:
        array = np.asarray(leaf)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
    except (TypeError, ValueError, RuntimeError, MemoryError) as error:
        raise GradientError(f"tensor {name_of(path)!r} can't be read: {error}") from error
    if not gradient_dtype(array.dtype):
        raise GradientError(
            f"tensor {name_of(path)!r} has dtype {array.dtype}; "
            "gradients must be float16, bfloat16, float32 or float64"
        )
    return array
