"""Shares out a pass over a loader whose loop gathers its outputs, as it would under DDP.

In each round the loop gets one batch, and `gather` returns the outputs of the round's batches in
the loader's order. A batch whose peer has died comes again. A loop that gathers nothing gets all.
A site shares the pass among its own ranks in the same way.
"""

from collections import defaultdict
from collections.abc import Generator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from accelerate.utils import recursively_apply
from xxhash import xxh3_64_hexdigest

from gradnet.accelerate import ranks
from gradnet.errors import ConfigError
from gradnet.frameworks.evaluation import Sharing
from gradnet.frameworks.group import Group, packed


class Evaluation:
    def __init__(self, group: Group, loader: Any) -> None:
        self.count = 0
        """The batches that the loop has been given."""
        self.is_split = False
        """Whether the peers' loops, or those of a site's ranks, were given different batches."""
        self._group, self._loader = group, loader
        self._sharing: Sharing | _RankSharing | None = None
        self._number = self._slot = 0  # The loop's batch, and its calls of `gather` for that.
        self._held: dict[int, dict[int, Any]] = defaultdict(dict)  # By slot, then by batch.
        self._delivered: dict[int, int] = defaultdict(int)

    def stop_sharing(self) -> None:
        if self._sharing:
            self._sharing.close()

    def batches(self) -> Generator[Any, None, None]:
        source, waiting = enumerate(self._loader), dict[int, Any]()
        while True:
            width = self._sharing.width if self._sharing else 1
            waiting.update(islice(source, max(0, width - len(waiting))))
            if not waiting:
                return
            if not self._sharing:
                kind = Sharing if ranks.count() == 1 else _RankSharing
                self._sharing = kind(self._group, waiting[0], _length_of(self._loader))
            numbers, self.is_split = sorted(waiting), self.is_split or width > 1
            self._number, self._slot = numbers[min(self._sharing.place, len(numbers) - 1)], 0
            self.count += 1
            yield waiting.pop(self._number)
            if not self._slot:
                self._sharing.close()
            for number in [number for number in waiting if self._is_complete(number)]:
                del waiting[number]

    def gather(self, data: Any, trims: bool) -> list[Any]:
        """The outputs that are due, one for each batch."""
        assert self._sharing
        slot, self._slot = self._slot, self._slot + 1
        if trims and (rows := self._rows_if_last()):
            data = data[:rows] if _is_objects(data) else recursively_apply(lambda t: t[:rows], data)
        if not _can_join(data):
            self._sharing.close()
        known = self._sharing.swap({self._number: data}, slot)
        if not (self.is_split or self._sharing.open):
            return [data]
        held, due = self._held[slot], []
        held.update({n: each for n, each in known.items() if n >= self._delivered[slot]})
        while self._delivered[slot] in held:
            due.append(held.pop(self._delivered[slot]))
            self._delivered[slot] += 1
        return due

    def _is_complete(self, number: int) -> bool:
        slots = range(self._slot)
        return bool(slots) and all(
            number < self._delivered[n] or number in self._held[n] for n in slots
        )

    def _rows_if_last(self) -> int:
        """accelerate trims what is gathered for a short last batch, as `loss.repeat(n)` needs."""
        loader = self._loader
        if self._number != _length_of(loader) - 1 or loader.drop_last or not loader.batch_size:
            return 0
        return int(len(loader.dataset) % loader.batch_size)


class _RankSharing:
    """`Sharing` among the ranks of a site. Each makes as many forward passes, as FSDP2 needs."""

    def __init__(self, group: Group, first: object, count: int) -> None:
        self.open, self.width, self.place = True, 1, 0
        self._peers, self._rank = Sharing(group, first, count), group.rank
        self._key = (content := packed(first)) and (count, xxh3_64_hexdigest(content))

    def close(self) -> None:
        self.open, self.width, self.place = False, 1, 0

    def swap(self, own: dict[int, Any], slot: int) -> dict[int, Any]:
        if not self.open:
            return own
        self._peers.swap({}, slot)  # It tells them that this site takes no part.
        posts = ranks.gathered((self._key, own))
        if not all(key and key == self._key for key, _ in posts):  # Their batches differ.
            self.close()
            return own
        self.width, self.place = len(posts), self._rank
        return {number: value for _, outputs in posts[::-1] for number, value in outputs.items()}


class Padding(NamedTuple):
    """What the script has asked of `pad_across_processes`."""

    tensor: torch.Tensor
    dim: int
    value: int
    first: bool


def concatenated(own: Any, parts: list[Any], paddings: list[Padding]) -> Any:
    """Tensors joined along their first dimension, in the structure of `own`; or lists joined."""
    if len(parts) == 1 and parts[0] is own:
        return own
    if isinstance(own, torch.Tensor):
        return torch.cat([own[:0]] if not parts else _padded(own, parts, paddings))
    if isinstance(own, Mapping):
        return {key: concatenated(own[key], [p[key] for p in parts], paddings) for key in own}
    if _is_objects(own):
        return [item for part in parts for item in part]
    if not isinstance(own, list | tuple):
        return own
    items = [concatenated(each, [p[n] for p in parts], paddings) for n, each in enumerate(own)]
    return own._make(items) if hasattr(own, "_make") else type(own)(items)


def _padded(
    own: torch.Tensor, parts: list[torch.Tensor], asked: list[Padding]
) -> list[torch.Tensor]:
    parts = [part.to(own.device) for part in parts]
    if len({part.shape[1:] for part in parts}) == 1:
        return parts
    if not asked:
        raise ConfigError(
            "the batches give tensors of different shapes, which can't be gathered. As under DDP, "
            "call accelerator.pad_across_processes(tensor, dim=1) first"
        )
    _, dim, value, first = next((each for each in asked if each.tensor is own), asked[-1])
    size, padded = max(part.shape[dim] for part in parts), []
    for part in parts:
        shape = list(part.shape)
        shape[dim] = size - shape[dim]
        pieces = [part, part.new_full(shape, value)]
        padded.append(torch.cat(pieces[::-1] if first else pieces, dim))
    return padded


def _holds_tensors(data: Any) -> bool:
    if isinstance(data, Mapping | list | tuple):
        items = data.values() if isinstance(data, Mapping) else data
        return bool(data) and all(map(_holds_tensors, items))
    return isinstance(data, torch.Tensor)


def _is_objects(data: Any) -> bool:
    return isinstance(data, list) and not _holds_tensors(data)


def _can_join(data: Any) -> bool:
    return _holds_tensors(data) or _is_objects(data)


def _length_of(loader: Any) -> int:
    try:
        return len(loader)
    except TypeError:
        return 0
