"""The answering end of a stream, the same on every kind of node."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from aiohttp import web

from gradnet.transport import routes
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.responses import http_error
from gradnet.transport.stream import STREAM_ERRORS, Stream
from gradnet.transport.tcp import take_over
from gradnet.transport.websocket import AcceptedWebSocket

Dialler = TypeVar("Dialler")
"""Who has dialled: a `channel_id` at the coordinator, and a node's number elsewhere."""
Handlers = Mapping[HeaderKind, Callable[[Stream, StreamHeader, Dialler], Awaitable[None]]]
"""Each answers one request of its kind, or raises `RequestRefusedError`."""


class RequestRefusedError(ConnectionError):
    """The node expects no such request from this dialler, and closes the stream."""


async def serve_stream(
    request: web.Request, proof: str, handlers: Handlers[Dialler], dialler: Dialler
) -> web.StreamResponse:
    """Accept the stream that `request` asks for, and serve it. The route has checked `dialler`."""
    upgrade, response = request.headers.get("Upgrade", "").lower(), web.StreamResponse()
    if upgrade not in (routes.UPGRADE, "websocket"):
        reason = f"this route needs Upgrade: {routes.UPGRADE} or websocket"
        raise http_error(web.HTTPUpgradeRequired, reason)
    if transport := request.transport:
        with contextlib.suppress(ConnectionError):  # The dialler has hung up already.
            if upgrade == routes.UPGRADE:
                stream = await take_over(transport, proof, request.headers)
            else:
                stream = websocket = AcceptedWebSocket(transport)
                await websocket.response.prepare(request)
                response = websocket.response
            await serve_requests(stream, handlers, dialler)
    return response


async def serve_requests(stream: Stream, handlers: Handlers[Dialler], dialler: Dialler) -> None:
    """Answer one request after another, until the stream ends or a request fails."""
    try:
        with contextlib.suppress(*STREAM_ERRORS):
            while True:
                header = await stream.read_header(*handlers)
                await handlers[HeaderKind(header.kind)](stream, header, dialler)
    finally:
        stream.abort()
