"""Which piece of a tensor each rank of an FSDP2 site holds."""

from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, distributed

from gradnet.errors import ConfigError


class Cut(NamedTuple):
    dim: int
    pieces: tuple[range, ...]
    """By rank: its indices along `dim`. Under hybrid sharding, several ranks hold each piece."""
    rank: int

    @property
    def own(self) -> range:
        return self.pieces[self.rank]

    @property
    def counts(self) -> bool:
        """Whether this is the first rank that holds its piece."""
        return self.pieces.index(self.own) == self.rank

    def whole_shape(self, piece: Tensor) -> torch.Size:
        shape = list(piece.shape)
        shape[self.dim] = max(each.stop for each in self.pieces)
        return torch.Size(shape)

    def piece_of(self, whole: Tensor, rank: int | None = None) -> Tensor:
        """A view of that rank's piece; by default, of this rank's."""
        piece = self.own if rank is None else self.pieces[rank]
        return whole.narrow(self.dim, piece.start, len(piece))

    def strided(self, first: int, stride: int) -> Self:
        """The cut of the tensor that has only every `stride`-th index, from `first` on."""

        def before(index: int) -> int:
            return len(range(first, index, stride))

        pieces = (range(before(each.start), before(each.stop)) for each in self.pieces)
        return self._replace(pieces=tuple(pieces))


def is_sharded(value: object) -> bool:
    """Whether it is a `DTensor`. Importing that class would slow every program's start."""
    return isinstance(value, Tensor) and hasattr(value, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's piece, in the same memory. Any other tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def cut_of(tensor: Any) -> Cut | None:
    """`None` if every rank holds all of it."""
    return _cut(tensor.device_mesh, tensor.placements, tensor.shape) if is_sharded(tensor) else None


def sharded_like(like: Any, value: Any) -> Any:
    """This rank's piece of a whole `value`, if that has the shape of a sharded tensor `like`."""
    whole = isinstance(value, Tensor) and not is_sharded(value)
    if not (whole and is_sharded(like) and value.shape == like.shape):
        return value
    from torch.distributed.tensor import distribute_tensor  # It is slow to import.

    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)


@lru_cache(maxsize=4096)
def _cut(mesh: Any, placements: tuple[Any, ...], shape: torch.Size) -> Cut | None:
    split = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    if not split:
        return None
    if len(split) > 1 or type(placements[split[0]]).__name__ != "Shard":
        raise ConfigError(
            f"a tensor is placed as {placements}, as by tensor parallelism. In a site every rank "
            "has batches of its own, so use only DistributedDataParallel or fully_shard"
        )
    dim, ranks = placements[split[0]].dim, mesh.mesh.movedim(split[0], 0)
    length, pieces = shape[dim], dict[int, range]()
    size = -(-length // len(ranks))
    for number, holders in enumerate(ranks):
        piece = range(min(number * size, length), min((number + 1) * size, length))
        pieces |= dict.fromkeys(holders.flatten().tolist(), piece)
    order = sorted(pieces)
    return Cut(dim, tuple(pieces[rank] for rank in order), order.index(distributed.get_rank()))
