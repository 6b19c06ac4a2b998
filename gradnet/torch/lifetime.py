"""A wrapper that is dropped or replaced without `close()` must not stay a member of its run."""

import contextlib
import gc
import logging
import threading
import weakref
from collections.abc import Callable

from torch import nn

from gradnet.protocol.jobs import Job

log = logging.getLogger("gradnet.torch")

_open: set["Lifetime"] = set()


class Lifetime:
    """Calls `leave` when `wrapper` is closed or collected. `leave` must not keep that alive.

    Open wrappers with an equal `seat` may be predecessors, as when a notebook's cell is run again.
    `job` is the job under which the wrapper has joined.
    """

    def __init__(
        self, wrapper: object, model: nn.Module, seat: object, job: Job, leave: Callable[[], None]
    ) -> None:
        self.job = job
        self._model = weakref.ref(model)
        self._seat = seat
        self._leave = leave
        self._earlier = open_at(seat)
        self._closer: threading.Thread | None = None
        self._finalizer = weakref.finalize(wrapper, self._end_soon)
        self._finalizer.atexit = False  # The peer sees to that.
        _open.add(self)

    @property
    def ended(self) -> bool:
        return self not in _open

    def end(self) -> None:
        self._finalizer.detach()
        _open.discard(self)
        self._earlier = []
        self._leave()

    def sweep(self) -> bool:
        """Whether a predecessor was dropped since this wrapper joined. If so, it has left by now.

        Call it before the first step. In the constructor it is too early, as the caller's variable
        has yet to be reassigned.
        """
        earlier, self._earlier = self._earlier, []
        if any(other._finalizer.alive for other in earlier):
            gc.collect()  # A wrapper and its scheduler hold each other.
        closers = [other._closer for other in earlier if other._closer]
        for closer in closers:
            closer.join()
        return bool(closers)

    def _end_soon(self) -> None:
        # The collector may be running on the peer's own thread, for which closing waits.
        closer = threading.Thread(target=self.end, name="gradnet-close", daemon=False)
        with contextlib.suppress(RuntimeError):  # The program is ending, which closes it too.
            closer.start()
            self._closer = closer


def open_at(seat: object) -> list[Lifetime]:
    return [lifetime for lifetime in _open.copy() if lifetime._seat == seat]


def end_earlier(model: nn.Module) -> None:
    """Close the wrapper that `model` has already, if any."""
    for lifetime in _open.copy():
        if lifetime._model() is model:
            log.warning("this model is wrapped again, so its earlier wrapper leaves the run")
            lifetime.end()
