"""A few threads for bulk work: system calls, encryption, copies and sums.

Small work stays on the event loop, since a hand-over costs some tens of microseconds. So does all
work while the machine has no idle core, as threads would then only add to the load. Either way the
loop decides everything, and no result differs.
"""

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

LARGE_BYTES = 256 * 1024
"""So many bytes are worth a thread, if they are to be encrypted, decoded or sent."""
MEMORY_SPEEDUP = 4
"""A plain copy, hash or sum is about so many times as fast, so it takes as many more bytes."""
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = max(0, min(4, _CORES - 2))
"""One core is left to the event loop and one to the caller. More threads would wait for the GIL."""
_IDLE_SECONDS = 1.0
_SAMPLE_SECONDS = 0.01


def is_large(nbytes: int) -> bool:
    """Whether work on so many bytes belongs on a thread."""
    return nbytes >= LARGE_BYTES and THREADS > 0 and _load.leaves_cores_idle()


class Job(asyncio.Future[T]):
    """Work on a thread. A task that is cancelled while it awaits one still waits for its end, so
    no thread uses a caller's memory after the call."""

    def cancel(self, msg: object = None) -> bool:
        return False


def start(work: Callable[[], T]) -> Job[T]:
    """Begin `work` on a thread. It must not block, and must use nothing of the event loop."""
    job: Job[T] = Job()
    _pool.submit(job, work)
    return job


async def offload(nbytes: int, work: Callable[..., T], *arguments: Any) -> T:
    """Call `work`, on a thread if it is large."""
    try:
        return await start(partial(work, *arguments)) if is_large(nbytes) else work(*arguments)
    finally:
        del work, arguments  # An error's traceback may end up in a cycle, which would keep them.


class _Load:
    """How many threads of the whole machine want a core, as a mean over the last few samples."""

    def __init__(self) -> None:
        self._mean, self._sampled_at = float(_CORES), 0.0

    def leaves_cores_idle(self) -> bool:
        if (now := time.monotonic()) >= self._sampled_at + _SAMPLE_SECONDS:
            self._mean, self._sampled_at = 0.7 * self._mean + 0.3 * _runnable(), now
        return self._mean <= _CORES - 1.5


def _runnable() -> int:
    try:
        with open("/proc/loadavg", "rb", buffering=0) as file:
            return int(file.read(100).split()[3].partition(b"/")[0])
    except (OSError, IndexError, ValueError):
        return 5  # Only Linux tells. Suppose a coordinator and four peers.


class _Pool:
    """Its threads end when they are idle, so that a closed peer leaves none behind."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Job[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0

    def submit(self, job: Job[T], work: Callable[[], T]) -> None:
        with self._lock:
            self._jobs.put((job, work))
            if self._threads < THREADS:
                try:
                    threading.Thread(target=self._serve, name="gradnet worker", daemon=True).start()
                    self._threads += 1
                except RuntimeError:  # The program is ending, or has reached its limit of threads.
                    if not self._threads:
                        _carry_out(*self._jobs.get())

    def _serve(self) -> None:
        while True:
            try:
                _carry_out(*self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._threads -= 1
                        return


def _carry_out(job: Job[T], work: Callable[[], T]) -> None:
    try:
        finish = partial(job.set_result, work())
    except Exception as error:
        finish = partial(job.set_exception, error)
    with contextlib.suppress(RuntimeError):  # The loop has been closed.
        job.get_loop().call_soon_threadsafe(finish)
    del job, work, finish  # An error refers to this frame.


_load, _pool = _Load(), _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)
