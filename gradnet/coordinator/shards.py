"""The routes of the coordinator's own share: a pipe, or two requests where none gets through."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from aiohttp import web

from gradnet.protocol import events
from gradnet.reducer.host import Reducer, StreamRefusedError
from gradnet.reducer.pipeline import Pipeline
from gradnet.transport import routes
from gradnet.transport.bodies import Body
from gradnet.transport.pipe import accept_pipe
from gradnet.transport.responses import attempt_in, cut, http_error

Member = Callable[[web.Request], contextlib.AbstractContextManager[str]]


class Shards:
    """`member(request)` names the peer behind a request, and cuts that when the peer goes."""

    def __init__(self, reducer: Reducer, member: Member, patience: float) -> None:
        self._reducer = reducer
        self._member = member
        self._patience = patience

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(routes.PIPE, self._pipe, allow_head=False),
            web.post(routes.CONTRIBUTION, self._upload),
            web.get(routes.PROVISIONAL, self._download, allow_head=False),
        ]

    async def _pipe(self, request: web.Request) -> web.Response:
        with self._member(request) as name:
            await self._reducer.serve(accept_pipe(request, routes.NO_PROOF), name, self._patience)
        return web.Response()

    async def _upload(self, request: web.Request) -> web.Response:
        with self._stream(request, "upload") as (pipeline, name):
            if request.content_length == pipeline.size:
                try:
                    await self._reducer.take_upload(pipeline, name, Body(request.content))
                except OSError:
                    raise http_error(web.HTTPConflict, "the attempt has ended") from None
                return web.Response(status=204)
        reason = f"its Content-Length is {request.content_length}, not {pipeline.size}"
        self._reducer.report(pipeline.order, events.Broke(name, reason))
        raise http_error(web.HTTPBadRequest, f"the upload is refused: {reason}")

    async def _download(self, request: web.Request) -> web.StreamResponse:
        with self._stream(request, "download") as (pipeline, _):
            response = web.StreamResponse()
            response.content_length = pipeline.size
            try:
                await response.prepare(request)
                async for (shard,) in pipeline.shards():
                    await response.write(shard)
            except OSError:
                cut(request)
            return response

    @contextlib.contextmanager
    def _stream(self, request: web.Request, kind: str) -> Iterator[tuple[Pipeline, str]]:
        with contextlib.ExitStack() as stack:
            name = stack.enter_context(self._member(request))
            stream = self._reducer.stream(*attempt_in(request), name, partial(cut, request), kind)
            try:
                pipeline = stack.enter_context(stream)
            except StreamRefusedError as error:
                raise http_error(web.HTTPConflict, str(error)) from None
            yield pipeline, name
