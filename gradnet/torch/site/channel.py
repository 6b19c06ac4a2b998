"""Meetings of a site's ranks: each brings a value, rank 0 decides, and all get its answer."""

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gradnet import errors
from gradnet.errors import ConfigError, GradnetError
from gradnet.errors.wording import duration
from gradnet.torch.site.wires import SAME_CALLS, SiteLostError, Wires

log = logging.getLogger("gradnet.torch")

_NOTICE_SECONDS = 30.0
_FAILED = "an error"  # The topic of a rank that has raised on its way to a meeting.


class Channel:
    """Without arguments it is that of a single process, whose meetings cost nothing."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.wires = Wires(rank, size)
        self.orders: dict[str, Callable[[], object]] = {}
        """What the other ranks do when rank 0 gives that `order`."""
        self.deciding = False
        """The other ranks are waiting for rank 0's answer, and so can take orders."""
        self._speaking = threading.RLock()  # Of rank 0's threads, one speaks at a time.
        self._meeting = threading.RLock()
        self._ordering: int | None = None  # The thread that gives an order.
        self._waiting: tuple[str, float] | None = None  # The meeting, and since when.

    def connect(self, groups: Sequence[Any], device: torch.device) -> None:
        self.wires.connect(groups, device)
        watching = weakref.ref(self), min(self.wires.timeout.total_seconds() / 3, 5.0)
        threading.Thread(target=_watch, args=watching, name="gradnet-site", daemon=True).start()

    def meet(self, topic: str, value: Any = None, decide: Callable[[list[Any]], Any] = list) -> Any:
        """Every rank brings a `value`, and gets what `decide` makes of all of them on rank 0.

        The values and the answer are plain data. What `decide` raises, every rank raises.
        """
        if self.size == 1:
            return decide([value])
        with self._one_thread():
            try:
                return self._ask(topic, value) if self.rank else self._lead(topic, value, decide)
            except (KeyboardInterrupt, SystemExit):  # Nobody knows who would speak next.
                self.wires.abandon("this rank was interrupted")
                raise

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
        with self._speaking:
            self._tell("order", name)
            self._ordering = threading.get_ident()
            try:
                with self.sharing_errors():
                    yield
                    self.meet(name)
            finally:
                self._ordering = None

    def _lead(self, topic: str, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        with self._awaiting(topic):
            posts = [(topic, value), *map(self.wires.receive, range(1, self.size))]
        try:
            _check(posts)
            with self._deciding():
                answer = decide([value for _, value in posts])
            self._tell("answer", answer)
        except Exception as error:
            with contextlib.suppress(SiteLostError):
                self._tell("error", _described(_shared(error), 0))
            raise
        return answer

    def _ask(self, topic: str, value: Any) -> Any:
        with self._awaiting(topic):
            self.wires.send([0], (topic, value))
        while True:
            with self._awaiting(topic):
                kind, content = self.wires.receive(0)
            if kind == "answer":
                return content
            if kind == "error":
                raise _rebuilt(*content)
            if kind == "order":  # Rank 0 learns of an error, and raises it if it matters.
                with contextlib.suppress(Exception), self.sharing_errors():
                    self.orders[content]()
                    self.meet(content)

    @contextlib.contextmanager
    def _one_thread(self) -> Iterator[None]:
        if self._ordering == threading.get_ident():
            yield
            return
        if not self._meeting.acquire(blocking=False):
            raise ConfigError(
                "two threads of this rank call gradnet at once. Fetch the batches in the loop's "
                "thread, and prefetch with num_workers="
            )
        try:
            yield
        finally:
            self._meeting.release()

    @contextlib.contextmanager
    def _deciding(self) -> Iterator[None]:
        before, self.deciding = self.deciding, True
        try:
            yield
        finally:
            with self._speaking:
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
        if self._speaking.acquire(blocking=False):
            with contextlib.suppress(SiteLostError):
                if self.deciding:
                    self._tell("wait", None)
            self._speaking.release()
        topic, since = self._waiting or ("", time.monotonic())
        if (seconds := time.monotonic() - since) > _NOTICE_SECONDS:
            self._waiting = topic, float("inf")
            text = "rank %d has waited %s in %s for the other ranks. %s"
            log.warning(text, self.rank, duration(seconds), topic, SAME_CALLS)

    def _tell(self, kind: str, content: Any) -> None:
        with self._speaking:
            self.wires.send(range(1, self.size), (kind, content))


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
            raise ConfigError(
                f"rank 0 is in {posts[0][0]}, and rank {rank} in {topic}. {SAME_CALLS}"
            )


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
