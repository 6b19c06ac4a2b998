"""A node's background tasks: at most one in each role."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from gradnet.transport.loop import cancel


class Roles:
    def __init__(self, on_error: Callable[[BaseException], object]) -> None:
        self._on_error = on_error
        self._tasks: set[asyncio.Task[None]] = set()  # Also those that have yet to unwind.
        self._roles: dict[str, asyncio.Task[None]] = {}

    def get(self, role: str) -> "asyncio.Task[None] | None":
        return self._roles.get(role)

    def run(self, role: str, work: Coroutine[Any, Any, None] | None) -> None:
        """Cancel the task in this role, and give the role to `work`."""
        if before := self._roles.pop(role, None):
            before.cancel()
        if work:
            task = self._roles[role] = asyncio.create_task(work, name=role)
            self._tasks.add(task)
            task.add_done_callback(self._ended)

    def cancel_all(self) -> None:
        for role in list(self._roles):
            self.run(role, None)

    async def close(self) -> None:
        await cancel(*self._tasks)

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._tasks.remove(task)
        if self._roles.get(task.get_name()) is task:
            del self._roles[task.get_name()]
        if not task.cancelled() and (cause := task.exception()):
            self._on_error(cause)
