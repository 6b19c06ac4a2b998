"""Layouts: which tensors a gradient has, and where each lies in one flat run of bytes.

Those bytes are cut in three ways. A *block* is `BLOCK` of them. A *share* is the run of whole
blocks that one reducer sums in an attempt. A *shard* is the part of a share that is summed at one
time, so its size depends on how the uploads arrive.
"""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from importlib import import_module
from operator import attrgetter
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash
from numpy.typing import NDArray

from gradnet.errors import LayoutError
from gradnet.errors.wording import first_few

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
TreePath = tuple[str | int, ...]

BLOCK = 32 * 1024
"""Norms, checksums and codecs work on whole blocks. That is why the sizes of shares and shards
never change a bit of a result."""

DTYPE_NAMES = ("float64", "float32", "float16", "bfloat16")
"""Widest first: laid out in this order, every tensor is aligned without padding."""

_STOP, _PATH = attrgetter("stop"), attrgetter("path")


def dtype_named(name: str) -> np.dtype[Any]:
    """The dtype of one of `DTYPE_NAMES`."""
    if name == "bfloat16":
        import_module("ml_dtypes")  # Late, as it takes as long as all other imports together.
    return np.dtype(name)


@lru_cache(maxsize=64)
def gradient_dtype(dtype: np.dtype[Any]) -> str | None:
    """Its name, if it is one of `DTYPE_NAMES`."""
    return dtype.name if dtype.name in DTYPE_NAMES and dtype.isnative else None


def wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which arithmetic on `dtype` is done: at least float32."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def product_dtype(dtype: np.dtype[Any], factor: float) -> np.dtype[Any]:
    """The dtype in which to multiply by `factor`, which may be too small for float32."""
    return wide(dtype) if factor > 1e-30 else np.dtype(np.float64)


def largest_value(dtype: np.dtype[Any]) -> float:
    return 2.0**128 - 2.0**120 if dtype.name == "bfloat16" else float(np.finfo(dtype).max)


def name_of(path: TreePath) -> str:
    """What messages and records call the tensor at `path`."""
    return ".".join(map(str, path)) if path else "gradient"


class TensorSpec(NamedTuple):
    """One tensor of a layout. Without a dtype it stands for `None`: the name alone is known."""

    path: TreePath
    containers: str
    """A letter for each key of the path: `d`ict, `l`ist or `t`uple."""
    dtype: str | None
    shape: tuple[int, ...]
    non_gradient: bool = False
    """For a model's buffer: always averaged, and outside the norm and clipping."""


class Span(NamedTuple):
    """Bytes `start` to `stop` of the flat form hold values of `dtype`, from tensor `tensor` on."""

    start: int
    stop: int
    dtype: np.dtype[Any]
    tensor: int


def _in_order(specs: list[TensorSpec]) -> tuple[TensorSpec, ...]:
    """By path, with numbers before names."""
    try:
        return tuple(sorted(specs, key=_PATH))
    except TypeError:  # A dict has keys of both kinds, which takes the slower way.
        return tuple(sorted(specs, key=lambda s: [(isinstance(k, str), k) for k in s.path]))


class Layout:
    """Tensors in an order that depends only on their names and dtypes. Immutable."""

    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self.specs = _in_order(list(specs))
        self.paths = tuple(map(_PATH, self.specs))
        self.spans: list[Span] = []
        """One for each tensor that has a dtype."""
        self.segments: list[Span] = []
        """One for each dtype among the gradients, and for each among the other tensors."""
        self.nbytes = 0
        kinds: dict[tuple[str | None, bool], list[int]] = {}
        for index, spec in enumerate(self.specs):
            kinds.setdefault((spec.dtype, spec.non_gradient), []).append(index)
        for name, non_gradient in itertools.product(DTYPE_NAMES, (False, True)):
            if indices := kinds.get((name, non_gradient)):
                dtype, start = dtype_named(name), self.nbytes
                for index in indices:
                    stop = self.nbytes + math.prod(self.specs[index].shape) * dtype.itemsize
                    self.spans.append(Span(self.nbytes, stop, dtype, index))
                    self.nbytes = stop
                self.segments.append(Span(start, self.nbytes, dtype, indices[0]))
        self.offsets = {span.tensor: span.start for span in self.spans}
        self._fingerprint = xxhash.xxh3_128_intdigest(msgpack.packb(self.specs))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    def __repr__(self) -> str:
        return f"<Layout of {len(self.specs)} tensors, {self.nbytes} bytes>"

    def expanded(self) -> "Layout":
        """This layout with all its attributes at hand. Only those of `compaction.py` lack them."""
        return self

    def union(self, other: "Layout") -> "Layout":
        """This layout with its `None`s filled in from a peer's. Raises `LayoutError` on a clash."""
        if other == self:
            return self
        if self.paths != other.paths:
            ours, theirs = set(self.paths), set(other.paths)
            differences = [
                f"{verb} {first_few(sorted(repr(name_of(path)) for path in paths), 3)}"
                for verb, paths in (("lacks", ours - theirs), ("adds", theirs - ours))
                if paths
            ]
            raise LayoutError(
                f"compared with the run's tensors, this peer {' and '.join(differences)}; "
                "all peers send the same names, with None for a gradient they lack"
            )
        specs = tuple(map(_agree, self.specs, other.specs))
        return self if specs == self.specs else Layout(specs)

    def views(self, flat: Bytes) -> list[Array | None]:
        """The tensors inside `flat`, in the order of `specs`."""
        tensors: list[Array | None] = [None] * len(self.specs)
        for start, _, dtype, index in self.spans:
            tensors[index] = np.ndarray(self.specs[index].shape, dtype, flat, start)
        return tensors


NOTHING = Layout([TensorSpec((), "", None, ())])
"""The layout of a bare `None`."""


def overlapping(spans: Sequence[Span], start: int, stop: int) -> Iterator[Span]:
    """The non-empty parts of `spans` that lie within bytes `start` to `stop`."""
    for position in range(bisect_right(spans, start, key=_STOP), len(spans)):
        span = spans[position]
        first, last, dtype, tensor = span
        if first >= stop:
            return
        if start <= first < last <= stop:
            yield span
        elif (first := max(first, start)) < (last := min(last, stop)):
            yield Span(first, last, dtype, tensor)


def _agree(ours: TensorSpec, theirs: TensorSpec) -> TensorSpec:
    if ours == theirs:
        return ours
    if ours.dtype is None or theirs.dtype is None:
        return theirs if theirs.dtype else ours
    for quality in ("shape", "dtype", "non_gradient"):
        if getattr(ours, quality) != getattr(theirs, quality):
            raise LayoutError(
                f"tensor {name_of(ours.path)!r} has {quality} {getattr(theirs, quality)} on this "
                f"peer, but {getattr(ours, quality)} in the run"
            )
    return ours
