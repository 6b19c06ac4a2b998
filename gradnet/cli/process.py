"""What a command sets up for its own process: the log, and signals."""

import asyncio
import logging
import signal
from collections.abc import Callable
from types import FrameType

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


def log_to_stderr(pattern: str = "%(asctime)s %(levelname)s %(message)s") -> None:
    logging.basicConfig(format=pattern, datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("gradnet").setLevel(logging.INFO)


def on_signals(numbers: list[int], handler: Callable[[int], None]) -> None:
    """Have the running event loop call `handler(number)`."""
    loop = asyncio.get_running_loop()

    def relay(number: int, frame: FrameType | None) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(handler, number)

    _install(numbers, relay)


def exit_on_signals() -> None:
    """Make the stop signals unwind the stack, so that a peer leaves in good order."""

    def unwind(number: int, frame: FrameType | None) -> None:
        raise SystemExit(128 + number)

    _install(STOP_SIGNALS, unwind)


def _install(numbers: list[int], handler: Callable[[int, FrameType | None], None]) -> None:
    for number in numbers:
        nohup = (
            number == getattr(signal, "SIGHUP", 0) and signal.getsignal(number) == signal.SIG_IGN
        )
        if not nohup:
            signal.signal(number, handler)
