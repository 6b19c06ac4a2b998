"""What a caller gets for a step."""

from dataclasses import dataclass, field

import numpy as np

from gradnet.errors import LayoutError
from gradnet.protocol.fields import Position
from gradnet.protocol.history import Delivery
from gradnet.tensors.framing import EXACT
from gradnet.tensors.layout import NOTHING, Bytes, Layout, name_of
from gradnet.tensors.norms import scale_in_place
from gradnet.tensors.tree import Tree, flatten, skeleton_of, unflatten


@dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """A step's result. All but `included` and `resynced` is the same on every peer."""

    gradients: Tree = field(repr=False)
    """The clipped aggregate, shaped like the gradients handed in. The caller's to keep."""
    step: int
    """Counted from 1."""
    contributors: list[str]
    """The sorted names of the peers whose gradients are in it."""
    weight: float
    """The sum of the weights that they sent."""
    grad_norm: float
    """The L2 norm over all tensors, before clipping."""
    included: bool
    """Whether this peer's contribution is in it."""
    skipped: bool
    """Nothing was usable: the gradients are zero, and no model should be updated."""
    resynced: bool = False
    """The group's state was loaded instead. Such a result is also `skipped`."""
    digest: str
    """A hash of this result and all before it."""
    scalars: dict[str, float]
    """The weighted mean of each scalar that contributors reported."""
    _note: bytes = field(default=b"", repr=False)
    _phase: str | None = field(default=None, repr=False)
    _scale: float = field(default=1.0, repr=False)

    def gradients_like(self, example: Tree) -> Tree:
        """`gradients` in the containers of `example`, such as the model's parameters.

        A peer that has handed in no gradient yet has shown no types, and so gets plain dicts, lists
        and tuples. Raises `LayoutError` if `example` has other names.
        """
        if self.gradients is None:  # No peer had anything, not even names.
            return None
        skeleton, wanted = flatten(example)
        tensors = {spec.path: array for spec, array in flatten(self.gradients)[1].items()}
        if odd := tensors.keys() ^ {spec.path for spec in wanted}:
            path = min(odd, key=name_of)
            verb = "lacks" if path in tensors else "adds"
            raise LayoutError(f"compared with the result, the example {verb} {name_of(path)!r}")
        return unflatten(skeleton, tensors.__getitem__)


def make_result(
    delivery: Delivery,
    included: bool,
    own: tuple[Layout, Tree] | None,
    decoded: Bytes | None = None,
) -> Result:
    """The result takes over the memory of `decoded`, if that is given, or else of the payload.

    `own` is the layout and the containers of the caller's last gradient.
    """
    commit, payload = delivery
    layout = commit.layout.expanded()
    if commit.skipped:
        flat = np.zeros(layout.nbytes, np.uint8)
    elif decoded is not None:
        flat = decoded
    elif commit.compression != EXACT:
        flat = np.empty(layout.nbytes, np.uint8)
        commit.framing.decode(np.frombuffer(payload, np.uint8), flat, commit.framing.blocks)
    elif isinstance(payload, bytes):
        flat = np.frombuffer(payload, np.uint8).copy()
    else:
        flat = payload
    for start, stop, dtype, tensor in layout.segments:
        if not layout.specs[tensor].non_gradient:
            scale_in_place(flat[start:stop].view(dtype), commit.scale)
    return Result(
        gradients=_tree(layout, flat, own),
        step=commit.step,
        contributors=list(commit.contributors),
        weight=commit.weight,
        grad_norm=commit.grad_norm,
        included=included,
        skipped=commit.skipped,
        digest=commit.digest,
        scalars=dict(commit.scalars),
        _note=commit.note,
        _phase=commit.phase,
        _scale=commit.scale,
    )


def resynced_result(position: Position, own: tuple[Layout, Tree] | None) -> Result:
    """What the caller gets in place of the results up to `position`, whose state it was given."""
    layout = own[0] if own else NOTHING
    return Result(
        gradients=_tree(layout, np.zeros(layout.nbytes, np.uint8), own),
        step=position.step,
        contributors=[],
        weight=0.0,
        grad_norm=0.0,
        included=False,
        skipped=True,
        resynced=True,
        digest=position.digest,
        scalars={},
    )


def _tree(layout: Layout, flat: Bytes, own: tuple[Layout, Tree] | None) -> Tree:
    skeleton = own[1] if own and own[0].paths == layout.paths else skeleton_of(layout)
    tensors = dict(zip(layout.paths, layout.views(flat), strict=True))
    return unflatten(skeleton, tensors.__getitem__)
