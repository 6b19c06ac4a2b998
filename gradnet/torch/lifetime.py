"""A wrapper that is dropped or replaced without `close()` must not stay a member of its run."""

import contextlib
import gc
import logging
import threading
import weakref
from collections.abc import Callable, Sequence

from torch import nn

from gradnet.errors import ConfigError
from gradnet.torch.session import Session

log = logging.getLogger("gradnet.torch")

_open: set["Lifetime"] = set()


class Lifetime:
    """Closes `session` when `wrapper` is closed or collected. It keeps no wrapper alive.

    `identity` is the URL and name that the wrapper was given. An open wrapper with the same
    identity may be its predecessor, as when a notebook's cell is run again.
    """

    def __init__(
        self,
        wrapper: object,
        models: list[nn.Module],
        identity: object,
        session: Session,
        unhooks: Sequence[Callable[[], None]],
    ) -> None:
        self.session = session
        self._models = weakref.WeakSet(models)
        self._unhooks = unhooks
        self._thread = threading.current_thread()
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
        for unhook in self._unhooks:
            unhook()
        self.session.close()

    def refuse_second_wrapper(self) -> None:
        """Two wrappers in one loop would wait for each other, or take each other's name."""
        self._thread = threading.current_thread()
        if self._has_rival():
            gc.collect()  # One that was dropped may be held by its scheduler.
        if self._has_rival():
            raise ConfigError(
                "this script has two open wrappers, and a script is one peer. Wrap all its "
                "optimizers together: DistributedOptimizer([a, b], [model_a, model_b]), and call "
                "step(), or step(only=a) to take turns. If the other wrapper is no longer in use, "
                "close() it"
            )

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

    def _has_rival(self) -> bool:
        """Threads may be peers of their own. So only wrappers last used on this one count."""
        rivals = (other for other in open_as(self._identity) if other._finalizer.alive)
        return sum(other._thread is threading.current_thread() for other in rivals) > 1

    def _end_soon(self) -> None:
        # Closing waits for the peer's thread, and the garbage collector may be running on that one.
        closer = threading.Thread(target=self.end, name="gradnet-close", daemon=False)
        with contextlib.suppress(RuntimeError):  # The program is ending, which closes it too.
            closer.start()
            self._closer = closer


def open_as(identity: object) -> list[Lifetime]:
    return [lifetime for lifetime in _open.copy() if lifetime._identity == identity]


def end_earlier(models: list[nn.Module]) -> None:
    """Close the wrapper that one of `models` has already, if any."""
    for lifetime in _open.copy():
        if any(model in lifetime._models for model in models):
            log.warning("this model is wrapped again, so its earlier wrapper leaves the run")
            lifetime.end()
