"""A wrapper that is dropped or replaced without `close()` must not stay a member of its run."""

import contextlib
import gc
import logging
import threading
import weakref

from torch import nn

from gradnet.torch.session import Session

log = logging.getLogger("gradnet.torch")

_open: set["Lifetime"] = set()


class Lifetime:
    """Closes `session` when `wrapper` is closed or collected. It keeps no wrapper alive.

    `identity` is the URL and name that the wrapper was given. An open wrapper with the same
    identity may be its predecessor, as when a notebook's cell is run again.
    """

    def __init__(
        self, wrapper: object, model: nn.Module, identity: object, session: Session
    ) -> None:
        self.session = session
        self._model = weakref.ref(model)
        self._identity = identity
        self._earlier = open_as(identity)
        self._closer: threading.Thread | None = None
        self._finalizer = weakref.finalize(wrapper, self._end_soon)
        self._finalizer.atexit = False  # The peer closes itself at exit.
        _open.add(self)

    @property
    def ended(self) -> bool:
        return self not in _open

    def end(self) -> None:
        self._finalizer.detach()
        _open.discard(self)
        self._earlier = []
        self.session.close()

    def collect_predecessors(self) -> bool:
        """Wait until the predecessors that were dropped have left. Returns whether there were any.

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
        # Closing waits for the peer's thread, and the garbage collector may be running on that one.
        closer = threading.Thread(target=self.end, name="gradnet-close", daemon=False)
        with contextlib.suppress(RuntimeError):  # The program is ending, which closes it too.
            closer.start()
            self._closer = closer


def open_as(identity: object) -> list[Lifetime]:
    return [lifetime for lifetime in _open.copy() if lifetime._identity == identity]


def end_earlier(model: nn.Module) -> None:
    """Close the wrapper that `model` has already, if any."""
    for lifetime in _open.copy():
        if lifetime._model() is model:
            log.warning("this model is wrapped again, so its earlier wrapper leaves the run")
            lifetime.end()
