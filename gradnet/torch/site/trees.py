"""Nested state on its way to rank 0, where it is whole, and back. Every rank must call these."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradnet.tensors.containers import take_apart
from gradnet.tensors.layout import gradient_dtype
from gradnet.tensors.state import flatten_state, pack_state, unpack_state
from gradnet.tensors.torch_views import as_array, as_tensor
from gradnet.torch.site.cuts import Cut, cut_of, is_sharded, local
from gradnet.torch.site.ranks import Site

Path = tuple[Any, ...]

_STAND_IN = "(a tensor that follows) "
_SMALL_BYTES = 16 * 1024
"""Such a tensor goes whole, inside the message: a transfer would cost more."""


def mapped(tree: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A like tree, with `change(path, leaf)` for each leaf."""
    if isinstance(tree, Tensor | np.ndarray) or not (container := take_apart(tree)):
        return change(path, tree)
    return container.like({k: mapped(v, change, (*path, k)) for k, v in container.items.items()})


def localized(tree: Any) -> Any:
    """With this rank's piece for each sharded tensor. It needs no other rank."""
    return mapped(tree, lambda _, leaf: local(leaf))


def sharded_in(tree: Any) -> dict[Path, Tensor]:
    found: dict[Path, Tensor] = {}
    mapped(tree, lambda path, leaf: is_sharded(leaf) and found.update({path: leaf}))
    return found


def collected(site: Site, tree: Any) -> Any:
    """On rank 0, with every sharded tensor whole. If there are none, it needs no other rank."""
    if not (sharded := sharded_in(tree) if site.sharded else {}):
        return tree
    wholes = site.whole(sharded, {p: cut for p, t in sharded.items() if (cut := cut_of(t))})
    return mapped(tree, lambda path, leaf: local(wholes.get(path, leaf)))


def spread(
    site: Site, tree: Any, like: Callable[[Path], Tensor | Cut | None], own: Any = None
) -> Any:
    """Rank 0's `tree` for every rank. All that has travelled is in host memory.

    Where `like` gives a sharded tensor of a leaf's shape, the leaf is sharded alike. Where it gives
    a cut, the leaf is the rank's piece. The other ranks take their containers' types from `own`.
    """
    if site.size == 1 and not site.sharded:
        return tree
    wholes: list[Tensor] = []
    hollow = None

    def take_out(_: Path, leaf: Any) -> Any:
        if (whole := _tensor_in(leaf)) is None or whole.nbytes <= _SMALL_BYTES:
            return leaf
        wholes.append(whole)
        dtype = str(whole.dtype).removeprefix("torch.")
        return _STAND_IN + json.dumps([len(wholes) - 1, whole.shape, dtype, torch.is_tensor(leaf)])

    def describe(_: object) -> object:
        nonlocal hollow
        hollow = mapped(tree, take_out)
        return pack_state(flatten_state(hollow))

    packed = site.channel.meet("taking rank 0's values", None, describe)
    transfers: dict[int, tuple[Tensor, Cut | None]] = {}

    def put_in(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, str) and leaf.startswith(_STAND_IN):
            number, shape, dtype, is_tensor = json.loads(leaf.removeprefix(_STAND_IN))
            room = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            made, cut = _piece(room if site.rank else wholes[number], like(path))
            transfers[number] = local(made) if site.rank else wholes[number], cut
        elif (model := like(path)) is not None and (whole := _tensor_in(leaf)) is not None:
            (made, _), is_tensor = _piece(whole, model), torch.is_tensor(leaf)
        else:
            return leaf
        return made if is_tensor else as_array(made)

    tree = mapped(unpack_state(packed, own) if site.rank else hollow, put_in)
    site.channel.wires.spread([transfers[number] for number in sorted(transfers)])
    return tree


def _tensor_in(leaf: object) -> Tensor | None:
    if isinstance(leaf, np.ndarray) and gradient_dtype(leaf.dtype):
        return as_tensor(leaf)
    return leaf.detach().cpu() if isinstance(leaf, Tensor) else None


def _piece(whole: Tensor, like: Tensor | Cut | None) -> tuple[Tensor, Cut | None]:
    """This rank's piece of `whole`, or room for it if that is a meta tensor."""
    if isinstance(like, Tensor) and is_sharded(like) and like.shape == whole.shape:
        cut = cut_of(like)
        made = torch.empty_like(
            like, dtype=whole.dtype, device="cpu", memory_format=torch.contiguous_format
        )
        if not whole.is_meta:
            local(made).copy_(cut.piece_of(whole) if cut else whole)
        return made, cut
    cut = like if isinstance(like, Cut) else None
    piece = cut.piece_of(whole) if cut else whole
    if piece.is_meta:
        piece = torch.empty(piece.shape, dtype=piece.dtype, device="cpu")
    return piece, cut
