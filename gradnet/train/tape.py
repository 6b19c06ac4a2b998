"""autograd's tape, with nodes that are numbered, keep their dtype and free their activations.

autograd traces the operations, knows their derivatives and walks the graph. The serial numbers tell
a checkpointed block which nodes it has made.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import xxhash
from autograd.core import VJPNode, backward_pass, vspace
from autograd.tracer import isbox, new_box, notrace_primitives, trace_stack

from gradnet.errors import ConfigError

Value = Any
"""An array, or autograd's box around one."""
Rule = Callable[[Any], Iterable[Any]]
"""From the gradient of a node to those of its parents."""


class OperationHash:
    """A hash of the operations since node `start`, which shows whether a block repeated itself."""

    def __init__(self, start: int) -> None:
        self.start = start
        self.hash = xxhash.xxh3_128()

    def note(self, operation: str, inputs: Iterable[TapeNode]) -> None:
        places = [n.serial - self.start if n.serial >= self.start else ~n.serial for n in inputs]
        self.hash.update(f"{operation}{places}".encode())


class Tape:
    """One forward and backward pass."""

    def __init__(self, level: int) -> None:
        self.level = level
        self.length = 0
        self.closed = False
        self.hashes: list[OperationHash] = []

    def box(self, value: Any, parents: Sequence[TapeNode] = (), rule: Rule | None = None) -> Value:
        """Trace `value`, as an input or as a function of `parents`."""
        return new_box(
            value, self.level, TapeNode.__new__(TapeNode).attach(self, value, parents, rule)
        )

    @contextmanager
    def hashing(self) -> Iterator[OperationHash]:
        """Hash the operations that are traced in this `with` block."""
        self.hashes.append(OperationHash(self.length))
        try:
            yield self.hashes[-1]
        finally:
            self.hashes.pop()

    def node_of(self, value: Value) -> TapeNode | None:
        node = value._node if isbox(value) else None
        return node if isinstance(node, TapeNode) and node.tape is self else None

    def pull_back(
        self, seeds: Sequence[tuple[TapeNode, Any]], inputs: Sequence[TapeNode]
    ) -> list[Any]:
        """The gradients of `inputs`, given those of later nodes. A node can be walked only once."""
        gradients: dict[TapeNode, Any] = {}

        def collector(node: TapeNode) -> Rule:
            return lambda gradient: gradients.update({node: gradient}) or ()

        end = self.box(0.0, [node for node, _ in seeds], lambda _: [seed for _, seed in seeds])
        # Make the inputs leaves for now, so that the backward pass stops at them.
        originals = [(node, node.parents, node.rule) for node in inputs]
        for node in inputs:
            node.parents, node.rule = (), collector(node)
        try:
            backward_pass(0.0, end._node)
        finally:
            for node, parents, rule in originals:
                node.parents, node.rule = parents, rule
        return [gradients[node] if node in gradients else node.space.zeros() for node in inputs]


@contextmanager
def recording() -> Iterator[Tape]:
    with trace_stack.new_trace() as level:
        tape = Tape(level)
        try:
            yield tape
        finally:
            tape.closed = True


class TapeNode:
    """One traced operation. autograd makes it, as it does a `VJPNode`."""

    __slots__ = ("parents", "rule", "serial", "space", "tape")

    def __init__(
        self,
        value: Any,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        traced: tuple[int, ...],
        parents: tuple[TapeNode, ...],
    ) -> None:
        if any(parent.tape.closed for parent in parents):
            raise ConfigError("the model uses a traced value that it kept from an earlier call")
        rule = VJPNode(value, function, args, kwargs, traced, parents).vjp
        self.attach(parents[0].tape, value, parents, rule)
        if self.tape.hashes:
            constants = [arg for position, arg in enumerate(args) if position not in traced]
            name = getattr(function, "__name__", "")
            operation = f"{name}{traced}{_describe([constants, kwargs])}"
            for operations in self.tape.hashes:
                operations.note(operation, parents)

    def attach(
        self, tape: Tape, value: Any, parents: Sequence[TapeNode], rule: Rule | None
    ) -> Self:
        self.tape, self.parents, self.rule = tape, parents, rule
        self.space = vspace(value)
        self.serial = tape.length
        tape.length += 1
        return self

    def vjp(self, gradient: Any) -> list[Any]:
        rule, self.rule = self.rule, None  # The rule is what holds the activations.
        assert rule, "a node is walked once"
        return [node._conform(g) for node, g in zip(self.parents, rule(gradient), strict=True)]

    def _conform(self, gradient: Any) -> Any:
        """Some of autograd's rules widen float32, and `where` doesn't undo a broadcast."""
        if not isinstance(gradient, np.ndarray | np.generic):
            return gradient
        shape = self.space.shape
        if gradient.shape != shape:
            gradient = gradient.sum(axis=tuple(range(gradient.ndim - len(shape))))
            ones = tuple(axis for axis, size in enumerate(shape) if size == 1)
            gradient = gradient.sum(axis=ones, keepdims=True)
        inexact = self.space.dtype.kind in "fc"
        return gradient.astype(self.space.dtype, copy=False) if inexact else gradient


notrace_primitives[TapeNode] = notrace_primitives[VJPNode]


def _describe(constant: Any) -> str:
    if isinstance(constant, np.ndarray) and not constant.dtype.hasobject:
        content = xxhash.xxh3_64_hexdigest(constant.ravel().view(np.uint8).data)
        return f"{constant.shape}{content}"
    if isinstance(constant, dict):
        return _describe(list(constant.items()))
    if isinstance(constant, list | tuple):
        return f"[{','.join(map(_describe, constant))}]"
    plain = isinstance(constant, int | float | complex | str | slice | np.generic)
    return repr(constant) if plain else type(constant).__name__
