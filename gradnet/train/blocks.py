"""Gradient checkpointing: a block's activations are dropped, and recomputed in the backward pass.

A block is traced like any other code. Its nodes are then replaced by a single node, whose parents
are the older nodes that the block read: arguments, parameters and values closed over alike.
(autograd's own `checkpoint` sees only the arguments.)
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CellType
from typing import Any, NamedTuple

from gradnet.errors import ConfigError
from gradnet.train.tape import Rule, Tape, TapeNode, Value


class _Trace(NamedTuple):
    result: Any
    outputs: list[TapeNode]
    """The nodes in `result` that the block made."""
    inputs: list[TapeNode]
    digest: bytes


def checkpoint(tape: Tape, function: Callable[..., Any], args: tuple[Any, ...], name: str) -> Any:
    """Return `function(*args)`, and keep only its inputs for the backward pass."""
    saved_args = _map_leaves(args, lambda leaf: leaf)  # The caller may go on to change its lists.
    variables = _closure_values([function, *args])
    first = _trace(tape, function, args)
    if not first.outputs:
        return first.result
    inputs, digest = first.inputs, first.digest
    arrived: dict[int, Any] = {}

    def recompute(_: object) -> list[Any]:
        with _restored(variables):
            again = _trace(tape, function, saved_args)
        if again.digest != digest:
            raise ConfigError(
                f"block {name} did something else when it was recomputed. Pass it what changes "
                "as arguments, draw random numbers outside it or with net.choice, or turn "
                "gradient_checkpointing off"
            )
        seeds = [(again.outputs[place], arrived.pop(place)) for place in sorted(arrived)]
        return tape.pull_back(seeds, inputs)

    def receiver(place: int) -> Rule:
        return lambda gradient: arrived.update({place: gradient}) or [0.0]

    # The block's outputs hand their gradients to `arrived`, and only then does this node recompute.
    block = tape.box(0.0, inputs, recompute)._node
    places = {node: place for place, node in enumerate(first.outputs)}
    boxes: dict[TapeNode, Value] = {}

    def cut(leaf: Value) -> Value:
        node = tape.node_of(leaf)
        if node is None or node not in places:
            return leaf
        if node not in boxes:
            boxes[node] = tape.box(leaf._value, [block], receiver(places[node]))
        return boxes[node]

    return _map_leaves(first.result, cut)


def _trace(tape: Tape, function: Callable[..., Any], args: tuple[Any, ...]) -> _Trace:
    with tape.hashing() as operations:
        result = function(*args)
    found: list[TapeNode | None] = []
    _map_leaves(result, lambda leaf: found.append(tape.node_of(leaf)))
    outputs = [node for node in dict.fromkeys(found) if node and node.serial >= operations.start]
    operations.note("return", outputs)
    return _Trace(
        result, outputs, _older_inputs(outputs, operations.start), operations.hash.digest()
    )


def _older_inputs(outputs: list[TapeNode], start: int) -> list[TapeNode]:
    seen, stack = set(outputs), list(outputs)
    inputs: list[TapeNode] = []
    while stack:
        for parent in stack.pop().parents:
            if parent not in seen:
                seen.add(parent)
                (stack if parent.serial >= start else inputs).append(parent)
    return inputs


def _map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    if type(tree) is dict:
        return {key: _map_leaves(item, function) for key, item in tree.items()}
    if type(tree) in (list, tuple) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        return getattr(tree, "_make", type(tree))([_map_leaves(item, function) for item in tree])
    return function(tree)


def _closure_values(roots: Sequence[Any]) -> list[tuple[CellType, Any]]:
    """The present values of the functions' closure variables. A loop's variable changes later."""
    found: dict[int, tuple[CellType, Any]] = {}
    stack = list(roots)
    while stack:
        function = stack.pop()
        if isinstance(function, partial):
            stack += [function.func, *function.args, *function.keywords.values()]
        elif callable(function):
            for cell in getattr(function, "__closure__", None) or ():
                if id(cell) not in found:
                    with contextlib.suppress(ValueError):  # Not assigned yet.
                        found[id(cell)] = (cell, cell.cell_contents)
                        stack.append(cell.cell_contents)
    return list(found.values())


@contextlib.contextmanager
def _restored(variables: list[tuple[CellType, Any]]) -> Iterator[None]:
    present = []
    for cell, value in variables:
        with contextlib.suppress(ValueError):  # Deleted since.
            present.append((cell, cell.cell_contents))
        cell.cell_contents = value
    try:
        yield
    finally:
        for cell, value in present:
            cell.cell_contents = value
