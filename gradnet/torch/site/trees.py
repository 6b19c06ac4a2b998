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
    """Rank 0's `tree` for every rank, in host memory.

    Where `like` gives a sharded tensor of a leaf's shape, the leaf is sharded alike. Where it gives
    a cut, the leaf is the rank's piece. The other ranks take their containers' types from `own`.
    """
    if site.size == 1 and not site.sharded:
        return tree
    wholes: list[Tensor] = []
    specs: list[tuple[bool, str, tuple[int, ...]]] = []
    hollow = None

    def take_out(_: Path, leaf: Any) -> Any:
        is_array = isinstance(leaf, np.ndarray) and bool(gradient_dtype(leaf.dtype))
        if not (is_array or isinstance(leaf, Tensor)):
            return leaf
        wholes.append(whole := as_tensor(leaf) if is_array else leaf.detach().cpu())
        specs.append((is_array, str(whole.dtype).removeprefix("torch."), tuple(whole.shape)))
        return f"{_STAND_IN}{len(wholes) - 1}"

    def describe(_: object) -> object:
        nonlocal hollow
        hollow = mapped(tree, take_out)
        return pack_state(flatten_state(hollow)), json.dumps(specs)  # One value packs faster.

    packed, listed = site.channel.meet("taking rank 0's values", None, describe)
    specs = json.loads(listed)
    transfers: dict[int, tuple[Tensor, Cut | None]] = {}

    def put_in(path: Path, leaf: Any) -> Any:
        if not (isinstance(leaf, str) and leaf.startswith(_STAND_IN)):
            return leaf
        number = int(leaf.removeprefix(_STAND_IN))
        is_array, dtype, shape = specs[number]
        whole = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        made, cut = _piece(whole if site.rank else wholes[number], like(path))
        transfers[number] = local(made) if site.rank else wholes[number], cut
        return as_array(made) if is_array else made

    tree = mapped(unpack_state(packed, own) if site.rank else hollow, put_in)
    site.channel.wires.spread([transfers[number] for number in sorted(transfers)])
    return tree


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
    return torch.empty(
        piece.shape, dtype=piece.dtype, device="cpu"
    ) if piece.is_meta else piece, cut
