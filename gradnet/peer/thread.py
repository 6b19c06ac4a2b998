"""An event loop on a thread of its own, for callers that block."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from gradnet.errors import GradnetError
from gradnet.transport.loop import new_event_loop

T = TypeVar("T")


class LoopThread:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._stopping = asyncio.Event()
        made: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(target=self._run, args=[made], name="gradnet", daemon=True)
        self._thread.start()
        self._loop = made.result()

    @property
    def forked(self) -> bool:
        """Whether this is a forked child, which has a copy of the loop but not its thread."""
        return os.getpid() != self._pid

    def call(self, work: Coroutine[Any, Any, T], salvage: Callable[[T], object] | None = None) -> T:
        """Run `work` on the loop and wait for it.

        If a signal handler raises meanwhile, as on Ctrl-C, `work` is cancelled and has ended by the
        time that propagates. Should it have succeeded even so, its value goes to `salvage`.
        """
        if self.forked:
            work.close()
            raise GradnetError("this peer belongs to the parent process; connect anew after a fork")
        tasks: list[asyncio.Task[T]] = []
        ended, wake = False, threading.Lock()  # An `Event` costs enough to show in a small step.
        wake.acquire()

        def start() -> None:
            tasks.append(self._loop.create_task(work))
            tasks[0].add_done_callback(end)

        def stop() -> None:
            if not tasks:  # The signal came before `start` was even queued.
                work.close()
                end()
            for task in tasks:
                task.cancel()

        def end(task: object = None) -> None:
            nonlocal ended
            ended = True
            wake.release()

        def wait() -> None:
            while not ended:  # Waking now and then lets Python act on another thread's signal.
                wake.acquire(timeout=0.1)

        try:
            self._loop.call_soon_threadsafe(start)
            wait()
        except BaseException:
            self._loop.call_soon_threadsafe(stop)
            wait()
            if salvage and tasks and not tasks[0].cancelled() and not tasks[0].exception():
                salvage(tasks[0].result())
            raise
        return tasks[0].result()

    def soon(self, work: Callable[[], object]) -> None:
        """Run `work` on the loop, ahead of any later `call`, and don't wait for it."""
        if not self.forked and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(work)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def _run(self, made: Future[asyncio.AbstractEventLoop]) -> None:
        # Make the loop here. On the main thread, Windows' loop would take over signal wakeups.
        try:
            loop = new_event_loop()
        except Exception as error:
            made.set_exception(error)
            return
        made.set_result(loop)
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._stopping.wait())
