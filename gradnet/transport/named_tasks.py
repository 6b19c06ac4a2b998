"""A node's background tasks: at most one under each name."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from gradnet.transport.loop import cancel


class NamedTasks:
    def __init__(self, on_error: Callable[[BaseException], object]) -> None:
        self._on_error = on_error
        self._tasks: set[asyncio.Task[None]] = set()  # Includes cancelled ones, until they end.
        self._by_name: dict[str, asyncio.Task[None]] = {}

    def get(self, name: str) -> "asyncio.Task[None] | None":
        return self._by_name.get(name)

    def run(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        """Start `work`, in place of any task that has this name."""
        self.cancel(name)
        task = self._by_name[name] = asyncio.create_task(work, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)

    def cancel(self, *names: str) -> None:
        for name in names:
            if task := self._by_name.pop(name, None):
                task.cancel()

    def cancel_all(self) -> None:
        self.cancel(*self._by_name)

    async def close(self) -> None:
        await cancel(*self._tasks)

    def _on_done(self, task: "asyncio.Task[None]") -> None:
        self._tasks.remove(task)
        if self._by_name.get(task.get_name()) is task:
            del self._by_name[task.get_name()]
        if not task.cancelled() and (cause := task.exception()):
            self._on_error(cause)
