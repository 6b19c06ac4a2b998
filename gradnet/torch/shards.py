"""The sources of a `LeaseLoader`, each as a list of shards that can be read only in order."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from torch.utils.data import IterableDataset
from xxhash import xxh3_64_hexdigest

from gradnet.errors import ConfigError
from gradnet.peer.lease import Lease
from gradnet.protocol.fields import MAX_SHARDS, SHARD_PLACES

_KEPT_BATCHES = 4
_END = object()
_WHOLE_STREAM_STAGES = ("SkipExamplesIterable", "TakeExamplesIterable", "RepeatExamplesIterable")


class Shards(NamedTuple):
    count: int  # type: ignore[assignment]
    open: Callable[[int], Iterable[Any]]
    fingerprint: str = ""
    """Of what must be the same on every peer. Checkpoints store it, so it must never change."""


def shards_of(source: Any, read: Callable[[Any], Iterable[Any]] | None) -> Shards | None:
    """`None` for a data set with a length and an index."""
    if isinstance(source, Iterator):
        raise ConfigError(
            "an iterator can be read only once; give LeaseLoader the function that makes it, or "
            "a sorted list of shards and read="
        )
    if isinstance(source, str | bytes | os.PathLike):
        raise ConfigError("LeaseLoader takes a list of files and read=, also for one file")
    if isinstance(source, Mapping | set | frozenset):
        raise ConfigError(
            f"LeaseLoader can't read a {type(source).__name__}; give it one split of a data set, "
            "or a sorted list"
        )
    if read is not None:
        if not isinstance(source, Sequence) or not 1 <= len(source) <= MAX_SHARDS:
            raise ConfigError(f"with read=, the source must be a list of 1 to {MAX_SHARDS} shards")
        listed = list(source)
        return Shards(len(listed), lambda n: read(listed[n]), _hash(map(_name_of, listed)))
    if hasattr(source, "_ex_iterable"):
        return _hugging_face_shards(source)
    indexed = isinstance(source, Sized) and hasattr(source, "__getitem__")
    if indexed and not isinstance(source, IterableDataset):
        return None
    if isinstance(source, Iterable):
        return Shards(1, lambda _: source)
    if callable(source):
        return Shards(1, lambda _: source())
    raise ConfigError(
        f"LeaseLoader needs a data set, an iterable or a function, not a {type(source).__name__}"
    )


def _hugging_face_shards(source: Any) -> Shards:
    if getattr(source, "_distributed", None):
        raise ConfigError("LeaseLoader splits the data set itself; remove split_dataset_by_node")
    if not hasattr(source, "shard"):
        raise ConfigError("LeaseLoader needs datasets 3.1 or later for an IterableDataset")
    count = 1 if _spans_shards(source._ex_iterable) else min(source.num_shards, MAX_SHARDS)
    fingerprint = _hash([str(source.info.dataset_name), str(source.split)])
    if count <= 1:
        return Shards(1, lambda _: source, fingerprint)
    return Shards(count, lambda n: source.shard(count, n), fingerprint)


def _spans_shards(stage: Any) -> bool:
    """`skip`, `take` and `repeat` give other records if they are applied to each shard alone."""
    if type(stage).__name__ in _WHOLE_STREAM_STAGES:
        return True
    earlier = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return any(_spans_shards(each) for each in earlier if each is not None)


def _name_of(shard: object) -> str:
    """A file's name and size. Its folder, and the query of a URL, may differ between machines."""
    if isinstance(shard, str | os.PathLike):
        path = os.fsdecode(shard)
        if os.path.isfile(path):
            return f"{os.path.basename(path)} {os.path.getsize(path)}"
        return os.path.basename(urlsplit(path).path if "://" in path else path)
    if isinstance(shard, tuple):
        return " ".join(map(_name_of, shard))
    return str(shard) if isinstance(shard, int) else ""


def _hash(names: Iterable[str]) -> str:
    return xxh3_64_hexdigest("\n".join(names).encode(errors="replace"))


class ShardReader:
    """Reads leases from one open shard, which it opens anew only if it has to go back.

    It reads one record ahead, so that a shard's end is known with its last batch, and the epoch can
    end with the step on that batch.
    """

    def __init__(self, shards: Shards, batch_size: int) -> None:
        self._shards = shards
        self._batch_size = batch_size
        self._records: Iterator[Any] = iter(())
        self._place = -1  # That of `_next`, or of the shard's end.
        self._next: Any = _END
        self._recent: dict[int, Any] = {}  # By place. A batch that overflowed is lent again.
        self._had_records: set[int] = set()

    def read(self, lease: Lease) -> tuple[list[Any], int | None]:
        """Those of the lease's records that exist; and the shard's length, if its end is met."""
        shard, records = int(lease.indices[0]) // SHARD_PLACES, []
        for place in range(*lease._places):
            if place not in self._recent:
                self._seek(shard, place)
                if self._next is _END:
                    break
                self._recent[place] = self._next
                self._seek(shard, place + 1)
            records.append(self._recent[place])
        for place in list(self._recent)[: -_KEPT_BATCHES * self._batch_size]:
            del self._recent[place]
        ended = self._next is _END and self._is_open_at(lease._places[0])
        return records, self._place % SHARD_PLACES if ended else None

    def any_records(self, number: int) -> list[Any]:
        """A batch's worth, for padding."""
        if self._recent and not number:
            return list(self._recent.values())[-self._batch_size :]
        everything = chain.from_iterable(map(self._shards.open, range(self._shards.count)))
        if not (records := list(islice(everything, (number + 1) * self._batch_size))):
            raise ConfigError("the LeaseLoader's source has no records")
        return records[-self._batch_size :]

    def _is_open_at(self, place: int) -> bool:
        return place // SHARD_PLACES == self._place // SHARD_PLACES

    def _seek(self, shard: int, place: int) -> None:
        try:
            if not self._is_open_at(place) or place < self._place:
                self._open(shard)
                self._place = place - place % SHARD_PLACES
            while self._place < place and self._next is not _END:
                self._next = next(self._records, _END)
                self._place += 1
        except BaseException:
            self._place = -1  # A generator that has raised seems to have ended.
            raise

    def _open(self, shard: int) -> None:
        self._records = iter(self._shards.open(shard))
        self._next = next(self._records, _END)
        if self._next is not _END:
            self._had_records.add(shard)
        elif shard in self._had_records:
            raise ConfigError(
                f"shard {shard} of the LeaseLoader's source was empty when it was read again; the "
                "source must make a new iterator each time"
            )
