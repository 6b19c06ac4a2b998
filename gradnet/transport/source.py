"""Bulk bytes as their reader sees them, whether they come by a pipe, by HTTP or from next door."""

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
