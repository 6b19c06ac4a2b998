"""A reducer as a node hosts it: the attempt under way, and the routes of its shard streams."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from gradnet.protocol import events
from gradnet.protocol.actions import Reduce
from gradnet.reducer.pipeline import AttemptEndedError, Pipeline
from gradnet.reducer.summation import reduce_inline
from gradnet.tensors.buffers import Buffers
from gradnet.tensors.rules import NonFiniteError
from gradnet.transport import routes
from gradnet.transport.server import cut, http_error, whole_number


class Reducer:
    """`identify` names the member behind a request, or raises an HTTP error."""

    def __init__(
        self,
        identify: Callable[[web.Request], str],
        report: Callable[[Reduce, events.AttemptEvent], None],
    ) -> None:
        self._identify = identify
        self._report = report
        self._buffers = Buffers()
        self._pipeline: Pipeline | None = None
        # Each stream of the attempt that was ever opened, with its request while it lasts.
        self._streams: dict[tuple[str, str], web.Request | None] = {}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(routes.CONTRIBUTION, self._upload),
            web.get(routes.PROVISIONAL, self._download, allow_head=False),
        ]

    @property
    def nbytes(self) -> int:
        return self._pipeline.nbytes if self._pipeline else 0

    def starved(self) -> set[str]:
        return self._pipeline.starved() if self._pipeline else set()

    def begin(self, order: Reduce) -> None:
        try:
            if order.inline:
                self._report(order, reduce_inline(order))
            else:
                self._pipeline = Pipeline(order, partial(self._report, order), self._buffers)
        except NonFiniteError as error:
            self._report(order, events.NonFinite(order.names(error.positions)))
        except MemoryError:
            self._report(order, events.NoMemory())

    def end(self) -> None:
        if self._pipeline:
            self._pipeline.end()
        for request in self._streams.values():
            if request is not None:
                cut(request)
        self._pipeline, self._streams = None, {}

    async def _upload(self, request: web.Request) -> web.Response:
        with self._stream(request, "upload") as (pipeline, name):
            order, missing = pipeline.order, pipeline.order.layout.nbytes
            if request.content_length != missing:
                reason = f"its Content-Length is {request.content_length}, not {missing}"
                self._streams[name, "upload"] = None  # Not to be cut: it should get the answer.
                self._report(order, events.Broke(name, reason))
                raise http_error(web.HTTPBadRequest, f"the upload is refused: {reason}")
            with contextlib.suppress(OSError, HttpProcessingError, AttemptEndedError):
                while missing and (data := (await request.content.readchunk())[0]):
                    missing -= len(data)
                    self._report(order, events.Uploading(name, len(data)))
                    await pipeline.feed(name, data)
            if not pipeline.has_all(name):
                self._report(order, events.Broke(name, f"it ended {missing} bytes short"))
                raise http_error(web.HTTPConflict, "the attempt has ended")
        self._report(order, events.Uploaded(name))
        return web.Response(status=204)

    async def _download(self, request: web.Request) -> web.StreamResponse:
        with self._stream(request, "download") as (pipeline, _):
            response = web.StreamResponse()
            response.content_length = pipeline.order.layout.nbytes
            try:
                await response.prepare(request)
                async for shard in pipeline.shards():
                    await response.write(shard)
            except (OSError, AttemptEndedError):
                cut(request)
            return response

    @contextlib.contextmanager
    def _stream(self, request: web.Request, kind: str) -> Iterator[tuple[Pipeline, str]]:
        name, pipeline, streams = self._identify(request), self._pipeline, self._streams
        step, attempt = (whole_number(request.match_info[key], key) for key in ("step", "attempt"))
        if not pipeline or (pipeline.order.step, pipeline.order.attempt) != (step, attempt):
            raise http_error(web.HTTPConflict, f"attempt {attempt} at step {step} is not under way")
        if name not in pipeline.order.contributions:
            raise http_error(web.HTTPConflict, f"{name} is not a contributor to this attempt")
        if (name, kind) in streams:
            raise http_error(web.HTTPConflict, f"a second {kind} by {name}; the first one stands")
        streams[name, kind] = request
        try:
            yield pipeline, name
        finally:
            streams[name, kind] = None
