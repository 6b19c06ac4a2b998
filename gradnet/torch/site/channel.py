"""The connections between a site's rank 0 and its other ranks.

They are a Gloo group of their own, on host memory, whatever backend the model uses. So they take
no device memory, never mix with the model's collectives, and may be used by the peer's threads.
"""

import contextlib
import logging
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from gradnet import errors
from gradnet.errors import ConfigError, DisconnectedError, GradnetError
from gradnet.errors.wording import duration
from gradnet.tensors.state import flatten_state, pack_state, unpack_state
from gradnet.torch.site.cuts import Cut

log = logging.getLogger("gradnet.torch")

_PACKET_BYTES = 2048  # A message's length and its beginning. Most messages fit.
_NOTICE_SECONDS = 30.0
_FAILED = "an error"  # The topic of a rank that has raised on its way to a meeting.
_RULE = "Every rank of a site must make the same calls, in the same order"


class Channel:
    """Without arguments it is that of a single process, whose meetings cost nothing."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.orders: dict[str, Callable[[], object]] = {}
        """What the other ranks do when rank 0 gives that `order`."""
        self.deciding = False
        """The other ranks are waiting for rank 0's answer, and so can take orders."""
        self.patience: timedelta | None = None
        """In place of the process group's timeout."""
        self._group: Any = None
        self._lost = "it has been closed"
        self._lock = threading.RLock()  # Of rank 0's threads, one speaks at a time.
        self._waiting: tuple[str, float] | None = None  # The meeting, and since when.

    def connect(self, groups: Sequence[Any], device: torch.device) -> None:
        """`groups` together span the site. The channel takes its timeout from the first."""
        name = torch.tensor([secrets.randbits(62)], device=device)
        for group in groups:  # The store may still hold the addresses from before a restart.
            distributed.all_reduce(name, distributed.ReduceOp.MAX, group)
        world: Any = distributed.group.WORLD
        store = distributed.PrefixStore(f"gradnet/{name.item()}", world.get_group_store())  # type: ignore[attr-defined]
        timeout = groups[0]._get_backend(device).options._timeout
        self._group = distributed.ProcessGroupGloo(store, self.rank, self.size, timeout)
        watching = weakref.ref(self), min(timeout.total_seconds() / 3, 5.0)
        threading.Thread(target=_watch, args=watching, name="gradnet-site", daemon=True).start()

    def abandon(self, why: str) -> None:
        """Close the connections, so that no other rank waits for this one."""
        if self._group:
            self._group, self._lost = None, why

    # Meetings

    def meet(self, topic: str, value: Any = None, decide: Callable[[list[Any]], Any] = list) -> Any:
        """Every rank brings a `value`, and gets what `decide` makes of all of them on rank 0.

        The values and the answer are plain data. What `decide` raises, every rank raises.
        """
        if self.size == 1:
            with self._deciding():
                return decide([value])
        if self.rank:
            with self._awaiting(topic):
                self._send([0], (topic, value))
            return self._answer(topic)
        with self._awaiting(topic):
            posts = [(topic, value), *map(self._receive, range(1, self.size))]
        try:
            _check(posts)
            with self._deciding():
                answer = decide([value for _, value in posts])
            self._tell("answer", answer)
        except BaseException as error:
            with contextlib.suppress(DisconnectedError):
                self._tell("error", _described(_shared(error), 0))
            raise
        return answer

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """An error in the block is raised on all ranks. A meeting must end or follow the block."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and not hasattr(error, "_on_all_ranks"):
                with contextlib.suppress(GradnetError):
                    self.meet(_FAILED, _described(_shared(error), self.rank))
            raise

    @contextlib.contextmanager
    def order(self, name: str) -> Iterator[None]:
        """While rank 0 is `deciding`: the other ranks do `orders[name]` alongside the block."""
        with self._lock:
            self._tell("order", name)
            with self.sharing_errors():
                yield
                self.meet(name)

    # Tensors

    def collect(self, pieces: Sequence[tuple[Tensor, Cut]], tag: int = 0) -> list[Tensor]:
        """On rank 0, the whole tensors in host memory. Each thread needs a `tag` of its own."""
        if self.rank:
            sent = (piece for piece, cut in pieces if cut.counts)
            self._finish([self._begin("send", piece.cpu(), 0, tag) for piece in sent])
            return []
        wholes, transfers, copies = [], [], []
        for piece, cut in pieces:
            wholes.append(whole := torch.empty(cut.whole_shape(piece), dtype=piece.dtype))
            cut.piece_of(whole).copy_(piece)
            for rank in {cut.pieces.index(each) for each in cut.pieces} - {0}:
                place = cut.piece_of(whole, rank)
                copies.append((place, received := place.contiguous()))
                transfers.append(self._begin("recv", received, rank, tag))
        self._finish(transfers)
        for place, received in copies:
            place.copy_(received)
        return wholes

    def spread(self, tensors: Sequence[tuple[Tensor, Cut | None]]) -> None:
        """Rank 0 gives whole CPU tensors, and the others give room for their pieces.

        A tensor without a cut passes from each rank to the next, so that all copy at once.
        """
        arrivals = [
            self._begin("recv", tensor, 0 if cut else self.rank - 1) if self.rank else None
            for tensor, cut in tensors
        ]
        departures = []
        for (tensor, cut), arrival in zip(tensors, arrivals, strict=True):
            self._finish([arrival])
            if not cut and self.rank + 1 < self.size:
                departures.append(self._begin("send", tensor, self.rank + 1))
            for rank in range(1, self.size) if cut and not self.rank else ():
                assert cut
                departures.append(self._begin("send", cut.piece_of(tensor, rank), rank))
        self._finish(departures)

    # Inside

    def _answer(self, topic: str) -> Any:
        while True:
            with self._awaiting(topic):
                kind, content = self._receive(0)
            if kind == "answer":
                return content
            if kind == "error":
                raise _rebuilt(*content)
            if kind == "order":  # Rank 0 learns of an error, and raises it if it matters.
                with contextlib.suppress(Exception), self.sharing_errors():
                    self.orders[content]()
                    self.meet(content)

    @contextlib.contextmanager
    def _deciding(self) -> Iterator[None]:
        before, self.deciding = self.deciding, True
        try:
            yield
        finally:
            with self._lock:
                self.deciding = before

    @contextlib.contextmanager
    def _awaiting(self, topic: str) -> Iterator[None]:
        self._waiting = topic, time.monotonic()
        try:
            yield
        finally:
            self._waiting = None

    def _tick(self) -> None:
        """Rank 0 may wait for the run far longer than the other ranks would wait in silence."""
        if self._lock.acquire(blocking=False):
            with contextlib.suppress(DisconnectedError):
                if self.deciding:
                    self._tell("wait", None)
            self._lock.release()
        topic, since = self._waiting or ("", time.monotonic())
        if (seconds := time.monotonic() - since) > _NOTICE_SECONDS:
            self._waiting = topic, float("inf")
            text = "rank %d has waited %s in %s for the other ranks. %s"
            log.warning(text, self.rank, duration(seconds), topic, _RULE)

    def _tell(self, kind: str, content: Any) -> None:
        with self._lock:
            self._send(range(1, self.size), (kind, content))

    def _send(self, ranks: Sequence[int], message: object) -> None:
        packed = pack_state(flatten_state(message))
        data = np.zeros(max(_PACKET_BYTES, 8 + len(packed)), np.uint8)
        data[:8].view(np.int64)[0], data[8 : 8 + len(packed)] = len(packed), packed
        parts = torch.from_numpy(data).tensor_split([_PACKET_BYTES])
        self._finish([self._begin("send", part, rank) for rank in ranks for part in parts])

    def _receive(self, rank: int) -> Any:
        first = torch.empty(_PACKET_BYTES, dtype=torch.uint8, device="cpu")
        self._finish([self._begin("recv", first, rank)])
        length = int(first[:8].view(torch.int64))
        rest = first.new_empty(max(0, 8 + length - _PACKET_BYTES))
        self._finish([self._begin("recv", rest, rank)])
        return unpack_state(np.concatenate([first[8:].numpy(), rest.numpy()]))

    def _begin(self, verb: str, tensor: Tensor, rank: int, tag: int = 0) -> tuple[Any, int] | None:
        if not tensor.numel():
            return None
        data = tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
        with self._talking_to(rank):
            return getattr(self._group, verb)([data], rank, tag), rank

    def _finish(self, transfers: Sequence[tuple[Any, int] | None]) -> None:
        for transfer, rank in filter(None, transfers):
            with self._talking_to(rank):
                transfer.wait(self.patience) if self.patience else transfer.wait()

    @contextlib.contextmanager
    def _talking_to(self, rank: int) -> Iterator[None]:
        if not self._group:
            raise _shared(DisconnectedError(f"this site is lost: {self._lost}"))
        try:
            yield
        except RuntimeError as error:
            where = f" in {self._waiting[0]}" if self._waiting else ""
            late = f"rank {self.rank} waited too long for rank {rank}{where}. {_RULE}"
            self.abandon(late if "Timed out" in str(error) else f"rank {rank} has gone")
            raise _shared(DisconnectedError(f"this site is lost: {self._lost}")) from error


def _watch(reference: Callable[[], Channel | None], seconds: float) -> None:
    while channel := reference():
        channel._tick()
        del channel
        time.sleep(seconds)


def _check(posts: list[tuple[str, Any]]) -> None:
    for topic, value in posts:
        if topic == _FAILED:
            raise _rebuilt(*value)
    for rank, (topic, _) in enumerate(posts):
        if topic != posts[0][0]:
            raise ConfigError(f"rank 0 is in {posts[0][0]}, and rank {rank} in {topic}. {_RULE}")


def _shared(error: BaseException) -> BaseException:
    vars(error)["_on_all_ranks"] = True
    return error


def _described(error: BaseException, rank: int) -> tuple[str, str]:
    """The name of a class in `gradnet.errors`, and a text."""
    for kind in type(error).__mro__:
        if kind.__module__ == errors.__name__:
            return kind.__name__, str(error)
    return GradnetError.__name__, f"rank {rank} of this site raised {error!r}"


def _rebuilt(kind: str, text: str) -> BaseException:
    return _shared(getattr(errors, kind)(text))
