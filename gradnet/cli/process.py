"""What a command sets up for its own process: the limit on open files, and signal handlers."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


def allow_many_files() -> None:
    """The usual soft limit of 1024 descriptors would come long before `max_connections`."""
    if sys.platform == "win32":
        return
    import resource

    with contextlib.suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2**16 if hard == resource.RLIM_INFINITY else min(hard, 2**16)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def on_signals(numbers: list[int], handler: Callable[[int], object]) -> None:
    """Have the running event loop call `handler(number)`."""
    loop = asyncio.get_running_loop()

    def relay(number: int, frame: FrameType | None) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(handler, number)

    _install(numbers, relay)


class ExitOnSignals:
    """Makes the first stop signal unwind the stack, so that a peer leaves in good order."""

    def __init__(self) -> None:
        self._deferring = False
        self._ignoring = False
        self._pending: int | None = None
        _install(STOP_SIGNALS, self._on_signal)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Delay a stop signal that arrives in this block until the block ends."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        if self._pending:
            self._on_signal(self._pending, None)

    def ignore(self) -> None:
        self._ignoring = True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._deferring:
            self._pending = self._pending or number
        elif not self._ignoring:
            self.ignore()  # A second signal, as from a scheduler, must not cut the clean-up short.
            raise SystemExit(128 + number)


def _install(numbers: list[int], handler: Callable[[int, FrameType | None], None]) -> None:
    for number in numbers:
        is_hangup = number == getattr(signal, "SIGHUP", 0)
        if not (is_hangup and signal.getsignal(number) == signal.SIG_IGN):  # Respect nohup.
            signal.signal(number, handler)
