"""Worker processes on this machine: their start, their output and their end."""

import asyncio
import contextlib
import ctypes
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from gradnet.errors import ConfigError

_REAPER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py"))]

OnLine = Callable[[str, str, bool], None]
"""Takes a worker's name, a line of its output, and whether that came on stderr."""


class Exit(NamedTuple):
    name: str
    status: int
    reason: str = ""
    """What happened, if the command gave no status of its own."""
    final: bool = False
    """Whether a restart would be in vain, whatever the status."""

    def __str__(self) -> str:
        if self.reason:
            return f"{self.name} {self.reason}"
        if self.status >= 0:
            return f"{self.name} exited with status {self.status}"
        return f"{self.name} was ended by signal {-self.status} ({signal.strsignal(-self.status)})"


class Running(Protocol):
    def send_signal(self, number: int) -> None: ...
    def kill(self) -> None: ...


class Crew(Running, Protocol):
    """Workers, wherever they run. A signal goes to them all."""

    @property
    def running(self) -> Mapping[str, Running]: ...
    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None: ...
    async def next_exit(self) -> Exit: ...


class Worker:
    """A command under a reaper (see reaper.py), or on Windows on its own."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        kept = sys.platform != "win32"
        if sys.platform != "win32":
            # Where it is ignored, as Ray may have it, every exit status reads as 0. The `signal`
            # module would work only on the main thread.
            ctypes.CDLL(None).signal(signal.SIGCHLD, None)
        try:
            self.process = subprocess.Popen(
                _REAPER if kept else command,
                env=environment,
                stdin=subprocess.PIPE if kept else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise ConfigError(f"can't run {command[0]}: {str(error.strerror).lower()}") from None
        self._order(json.dumps(list(command)).encode() + b"\n")

    def send_signal(self, number: int) -> None:
        if self.process.stdin:
            self._order(bytes([number]))
        else:
            self.process.terminate()

    def kill(self) -> None:
        """End it, and all that it started. Doing so again does nothing."""
        if self.process.stdin:
            with contextlib.suppress(BrokenPipeError):
                self.process.stdin.close()
        else:
            self.process.kill()

    def _order(self, data: bytes) -> None:
        if (pipe := self.process.stdin) and not pipe.closed:
            with contextlib.suppress(BrokenPipeError):  # It has just ended.
                pipe.write(data)
                pipe.flush()


class Workers:
    """Leaving the `with` block kills what is left.

    `on_line` is called from other threads, one call at a time.
    """

    def __init__(self, on_line: OnLine) -> None:
        self.running: dict[str, Worker] = {}
        self._on_line = on_line
        self._passing_on = threading.Lock()
        self._exits: asyncio.Queue[Exit] = asyncio.Queue()
        self._watchers: list[threading.Thread] = []

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        for watcher in self._watchers:
            watcher.join()

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        worker = self.running[name] = Worker(command, {**environment, "GRADNET_NAME": name})
        loop = asyncio.get_running_loop()
        self._watchers.append(_thread(self._watch, name, worker.process, loop))

    async def next_exit(self) -> Exit:
        """Wait until a worker has ended and its output has been passed on."""
        ended = await self._exits.get()
        self.running.pop(ended.name).kill()  # This closes the pipe to its reaper.
        return ended

    def send_signal(self, number: int) -> None:
        for worker in self.running.values():
            worker.send_signal(number)

    def kill(self) -> None:
        for worker in self.running.values():
            worker.kill()

    def _watch(
        self, name: str, process: "subprocess.Popen[bytes]", loop: asyncio.AbstractEventLoop
    ) -> None:
        pipes = (process.stdout, process.stderr)
        pumps = [_thread(self._pump, name, pipe, pipe is process.stderr) for pipe in pipes]
        status = process.wait()
        for pump in pumps:
            # Wait for a slow reader of the output, but not for a process that escaped the reaper
            # and holds the pipe.
            pump.join(2)
            while pump.is_alive() and self._passing_on.locked():
                pump.join(2)
        loop.call_soon_threadsafe(self._exits.put_nowait, Exit(name, status))

    def _pump(self, name: str, pipe: IO[bytes], is_stderr: bool) -> None:
        # Universal newlines turn each redrawing of a progress bar into a line.
        with open(pipe.fileno(), errors="replace", closefd=False) as lines, pipe:
            for line in lines:
                # Keep reading whatever happens to the output, or the worker would block.
                with self._passing_on, contextlib.suppress(OSError):
                    self._on_line(name, line.rstrip("\n"), is_stderr)


def _thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread
