"""Bulk bytes as their reader sees them, whether they come by a stream or from this process."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

Took = Callable[[int], memoryview]
"""Is told how many bytes came, and returns where the next ones go: an empty view to stop."""


class Source(ABC):
    @abstractmethod
    async def read_into(self, view: memoryview) -> int:
        """Fill some of `view`, and return how much. 0 is the end."""

    async def read_on(self, view: memoryview, took: Took) -> None:
        """Read into `view`, and on into whatever `took` returns. The end raises `OSError`."""
        try:
            while view:
                if not (count := await self.read_into(view)):
                    raise ConnectionResetError("the connection closed")
                view = took(count)
        finally:
            del view  # An error's traceback may end up in a cycle, which would keep its memory.

    async def fill(
        self,
        view: memoryview,
        on_bytes: Callable[[int], object] | None = None,
        silence: float | None = None,
    ) -> None:
        """Fill all of `view`, and tell `on_bytes` of each piece.

        Raises `OSError` at the end, or once nothing has come for `silence` seconds.
        """
        loop = asyncio.get_running_loop()

        def took(count: int) -> memoryview:
            nonlocal view
            view = view[count:]
            if on_bytes:
                on_bytes(count)
            if silence and not limit.expired():
                limit.reschedule(loop.time() + silence)
            return view

        try:
            async with asyncio.timeout(silence) as limit:
                await self.read_on(view, took)
        finally:
            del view

    async def read_exactly(self, count: int, silence: float | None = None) -> bytes:
        """A copy of the next `count` bytes. It raises as `fill` does."""
        data = bytearray(count)
        await self.fill(memoryview(data), silence=silence)
        return bytes(data)
