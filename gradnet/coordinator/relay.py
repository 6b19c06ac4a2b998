"""Passes a snapshot from a donor's upload to a joiner's download, holding only a few chunks."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from gradnet.protocol.actions import OpenRelay
from gradnet.transport import routes
from gradnet.transport.responses import cut, http_error, whole_number

_CHUNKS = 4


class _Pipe:
    def __init__(self, order: OpenRelay) -> None:
        self.unused = {"POST": order.donor, "GET": order.joiner}
        self.chunks: asyncio.Queue[bytes] = asyncio.Queue(_CHUNKS)
        """An empty one is the end, early or not: the joiner knows the length."""
        self.streams: dict[asyncio.Task[Any] | None, web.Request] = {}


class Relay:
    def __init__(self) -> None:
        self._pipes: dict[int, _Pipe] = {}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(routes.STATE, self._upload),
            web.get(routes.STATE, self._download, allow_head=False),
        ]

    def open(self, order: OpenRelay) -> None:
        self._pipes[order.transfer] = _Pipe(order)

    def end(self, transfer: int) -> None:
        if pipe := self._pipes.pop(transfer, None):
            for task, request in pipe.streams.items():
                cut(request)
                if task:
                    task.cancel()

    async def _upload(self, request: web.Request) -> web.Response:
        with self._stream(request) as pipe:
            with contextlib.suppress(OSError, HttpProcessingError):
                while chunk := await request.content.read(routes.READ_BUFFER_BYTES):
                    await pipe.chunks.put(chunk)
            await pipe.chunks.put(b"")
        return web.Response(status=204)

    async def _download(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse()
        with self._stream(request) as pipe, contextlib.suppress(OSError):
            await response.prepare(request)
            while chunk := await pipe.chunks.get():
                await response.write(chunk)
        return response

    @contextlib.contextmanager
    def _stream(self, request: web.Request) -> Iterator[_Pipe]:
        transfer = whole_number(request.match_info["transfer"], "the transfer")
        pipe = self._pipes.get(transfer)
        if not pipe or pipe.unused.get(request.method) != request.headers.get(
            routes.LINK_HEADER, ""
        ):
            raise http_error(web.HTTPConflict, f"transfer {transfer} doesn't wait for this peer")
        del pipe.unused[request.method]
        task = asyncio.current_task()
        pipe.streams[task] = request
        try:
            yield pipe
        finally:
            del pipe.streams[task]
