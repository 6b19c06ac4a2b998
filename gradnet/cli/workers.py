"""Worker processes on this machine: their environment, their output and their end."""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO, NamedTuple

from gradnet.errors import ConfigError

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_PR_SET_PDEATHSIG = 1


class Exit(NamedTuple):
    name: str
    status: int

    def __str__(self) -> str:
        if self.status >= 0:
            return f"{self.name} exited with status {self.status}"
        return f"{self.name} was ended by signal {-self.status} ({signal.strsignal(-self.status)})"


def worker_environment(count: int) -> dict[str, str]:
    """This process's variables, with the cores divided among `count` workers by default."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // count))
    return {**dict.fromkeys(_THREAD_VARIABLES, threads), "PYTHONUNBUFFERED": "1", **os.environ}


class Workers:
    """Each worker leads its own process group, and leaving the `with` block kills what is left.

    `on_line(name, line, is_stderr)` is called from other threads.
    """

    def __init__(self, on_line: Callable[[str, str, bool], None]) -> None:
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self._on_line = on_line
        self._exits: asyncio.Queue[Exit] = asyncio.Queue()
        self._watchers: list[threading.Thread] = []

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        for watcher in self._watchers:
            watcher.join()

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        try:
            process = self.running[name] = subprocess.Popen(
                command,
                env={**environment, "GRADNET_NAME": name},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=_die_with_parent(),
            )
        except OSError as error:
            raise ConfigError(f"can't run {command[0]}: {str(error.strerror).lower()}") from None
        loop = asyncio.get_running_loop()
        self._watchers.append(_thread(self._watch, name, process, loop))

    async def next_exit(self) -> Exit:
        """Wait until a worker has ended and its output has been passed on."""
        ended = await self._exits.get()
        del self.running[ended.name]
        return ended

    def send_signal(self, number: int) -> None:
        for process in self.running.values():
            if process.returncode is None:
                _signal_group(process, number)

    def kill(self) -> None:
        self.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))

    def _watch(
        self, name: str, process: "subprocess.Popen[bytes]", loop: asyncio.AbstractEventLoop
    ) -> None:
        pipes = (process.stdout, process.stderr)
        pumps = [_thread(self._pump, name, pipe, pipe is process.stderr) for pipe in pipes]
        status = process.wait()
        _signal_group(process, getattr(signal, "SIGKILL", signal.SIGTERM))  # Its own children.
        for pump in pumps:
            pump.join(5)  # A child that made its own session may hold the pipe for ever.
        loop.call_soon_threadsafe(self._exits.put_nowait, Exit(name, status))

    def _pump(self, name: str, pipe: IO[bytes], is_stderr: bool) -> None:
        # Universal newlines turn each redrawing of a progress bar into a line.
        with open(pipe.fileno(), errors="replace", closefd=False) as lines, pipe:
            for line in lines:
                with contextlib.suppress(OSError):  # Keep reading, or the worker would block.
                    self._on_line(name, line.rstrip("\n"), is_stderr)


def _thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def _signal_group(process: "subprocess.Popen[bytes]", number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            process.terminate()
        else:
            os.killpg(process.pid, number)


def _die_with_parent() -> Callable[[], object] | None:
    """On Linux, have the kernel end a worker even if this process is killed outright."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
