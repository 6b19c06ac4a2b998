"""Reading an HTTP body as a pipe is read."""

from collections.abc import Callable

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from gradnet.errors import ProtocolError
from gradnet.transport.routes import READ_BUFFER_BYTES
from gradnet.transport.source import Source


class Body(Source):
    def __init__(self, content: aiohttp.StreamReader) -> None:
        self._content = content

    async def read_into(self, view: memoryview) -> int:
        try:
            piece = await self._content.read(min(len(view), READ_BUFFER_BYTES))
        except BaseException as error:
            del view  # aiohttp's errors end up in cycles, which would keep its memory.
            if isinstance(error, HttpProcessingError):
                raise ConnectionResetError(error.message) from None
            raise
        view[: len(piece)] = piece
        return len(piece)


async def fill(view: memoryview, source: Source, on_bytes: Callable[[int], object]) -> None:
    """Fill all of `view`, telling `on_bytes` of each piece."""
    filled = 0
    while filled < len(view):
        if not (count := await source.read_into(view[filled:])):
            raise ProtocolError(f"the stream ended after {filled} of {len(view)} bytes")
        filled += count
        on_bytes(count)
