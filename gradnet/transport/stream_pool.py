"""A node's streams to other nodes: opened when they are needed, and kept between requests.

A request doesn't know by which way its stream came about. The pool dials the other node, or has the
coordinator tell that node to dial in reverse, or has the coordinator relay.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable

from gradnet.errors import ProtocolError
from gradnet.protocol.fields import COORDINATOR, Finding, Route, Way
from gradnet.protocol.messages import Call, Probe, Probed, Welcome
from gradnet.transport.client import Client
from gradnet.transport.dialling import Dialler, abandon
from gradnet.transport.echo import echoed_rate
from gradnet.transport.failures import cause_of
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.loop import together
from gradnet.transport.serving import RequestRefusedError
from gradnet.transport.stream import STREAM_ERRORS, Stream
from gradnet.transport.way_search import WaySearch

_MAX_ROUTES = 4096
_MAX_IDLE = 2  # To one node: a peer may fetch results while it exchanges a share.


class StreamPool:
    def __init__(self, client: Client) -> None:
        self.timeout = 0.0
        """The seconds for which a node may fail to answer."""
        self._client = client
        self._routes: dict[int, Route] = {}
        self._ways: dict[int, Way] = {}  # To each node, once one has been found.
        self._idle: dict[int, list[Stream]] = {}
        self._call_numbers = itertools.count(1)
        self._calls: dict[tuple[int, int], asyncio.Future[Stream]] = {}  # By node and number.
        self._reversed: dict[Stream, asyncio.Event] = {}  # Each is set when its stream is dropped.

    def start(self, welcome: Welcome) -> None:
        """Dial all further streams as the member that got this `Welcome`."""
        self.close()
        self._dialler = Dialler(self._client, welcome.channel_id)
        self.timeout = welcome.heartbeat_timeout
        self._routes[COORDINATOR], self._ways[COORDINATOR] = Route(COORDINATOR), "direct"

    def close(self) -> None:
        for node in list(self._idle):
            self._discard_idle(node)
        self._routes, self._ways = {}, {}

    def add_routes(self, *found: Route) -> None:
        """Note how some nodes may be reached, as the coordinator has told it."""
        self._routes |= {route.node: route for route in found if route.node != COORDINATOR}
        for node in [node for node in self._routes if node != COORDINATOR][:-_MAX_ROUTES]:
            del self._routes[node]
            self._ways.pop(node, None)

    @contextlib.asynccontextmanager
    async def request(self, node: int, header: StreamHeader) -> AsyncIterator[Stream]:
        """A stream to `node` on which `header` has been sent. Raises `STREAM_ERRORS`.

        The stream serves the next request too, unless the block ends with an exception.
        """
        stream = await self._take(node, self.timeout)
        way = self._ways.get(node)
        try:
            await stream.write(header.pack())
            yield stream
        except BaseException:
            self._drop(stream)
            raise
        if way == self._ways.get(node):
            self._keep(node, stream)
        else:  # Plans now count on the new way.
            self._drop(stream)

    async def probe(self, probe: Probe, tell: Callable[[Probed], object]) -> None:
        """Carry out `probe`, and `tell` its findings: all at once, and later the final ones."""
        for node in [node for node, idle in self._idle.items() if all(s.closed for s in idle)]:
            self._discard_idle(node)
        if probe.seconds:
            echoes = (self._measure(route.node, probe) for route in probe.routes)
            tell(Probed(probe.number, tuple(await asyncio.gather(*echoes))))
            return
        self.add_routes(*probe.routes)
        searches = [self._search(route, probe.limit) for route in probe.routes]

        async def first(search: WaySearch) -> Finding:
            return self._adopt(search, await search.first())

        async def follow_up(search: WaySearch, finding: Finding) -> None:
            if not finding.final:
                tell(Probed(probe.number, (self._adopt(search, await search.final()),)))

        try:
            findings = await asyncio.gather(*map(first, searches))
            tell(Probed(probe.number, tuple(findings)))
            await together(*map(follow_up, searches, findings))
        finally:
            for search in searches:
                search.close()

    @contextlib.asynccontextmanager
    async def answer(self, call: Call) -> AsyncIterator[Stream]:
        """Open the stream that `call` asks for, to serve the caller. Raises `STREAM_ERRORS`."""
        if call.route:
            stream = await self._dialler.node(call.route, self.timeout)
        else:
            stream = await self._take(COORDINATOR, self.timeout)
        try:
            microseconds = round(1e6 * stream.round_trip)
            await stream.write(StreamHeader(HeaderKind.CALLED, call.number, microseconds).pack())
            yield stream
        finally:
            stream.abort()

    async def take_reversed(self, stream: Stream, header: StreamHeader, dialler: int) -> None:
        """Answer a `CALLED`: the stream is this pool's from now on, until the pool drops it."""
        if not (call := self._calls.get((dialler, header.first))) or call.done():
            raise RequestRefusedError
        stream.round_trip = header.second / 1e6
        dropped = self._reversed[stream] = asyncio.Event()
        call.set_result(stream)
        try:
            await dropped.wait()
        finally:
            del self._reversed[stream]
        raise ConnectionAbortedError("the stream was dropped")

    def _search(self, route: Route, limit: float) -> WaySearch:
        return WaySearch(route, lambda way: self._open(route, way, limit), self._drop)

    def _adopt(self, search: WaySearch, finding: Finding) -> Finding:
        """Use the way that was found. Older streams may have gone another way, or be dead."""
        if finding.failure is None and (
            search.stream or finding.way != self._ways.get(finding.node)
        ):
            self._discard_idle(finding.node)
            self._ways[finding.node] = finding.way
            if search.stream:
                self._keep(finding.node, search.stream)
        return finding

    async def _measure(self, node: int, probe: Probe) -> Finding:
        try:
            stream = await self._take(node, probe.limit)
            try:
                return Finding(node, rate=await echoed_rate(stream, probe.seconds))
            finally:
                self._drop(stream)  # An echo has no end.
        except STREAM_ERRORS as error:
            return Finding(node, cause_of(error))

    async def _take(self, node: int, limit: float) -> Stream:
        if not (route := self._routes.get(node)):
            raise ProtocolError("there is no way to dial it")
        if node not in self._ways:  # No probe has come before, as when a joiner dials its donor.
            with contextlib.closing(self._search(route, limit)) as search:
                if failure := self._adopt(search, await search.first()).failure:
                    raise ProtocolError(failure)
        while idle := self._idle.get(node):
            if not (stream := idle.pop()).closed:
                return stream
            self._drop(stream)
        return await self._open(route, self._ways[node], limit)

    async def _open(self, route: Route, way: Way, limit: float) -> Stream:
        if route.node == COORDINATOR:
            return await self._dialler.coordinator(limit)
        if way == "direct":
            return await self._dialler.node(route, limit)
        async with asyncio.timeout(limit):
            return await (self._call_back if way == "reversed" else self._relayed)(route.node)

    async def _call_back(self, node: int) -> Stream:
        key = node, next(self._call_numbers)
        call: asyncio.Future[Stream] = asyncio.get_running_loop().create_future()
        self._calls[key] = call
        try:
            async with self.request(COORDINATOR, StreamHeader(HeaderKind.CALL_BACK, *key)) as asked:
                await asked.read_header(HeaderKind.DONE)
            return await call
        except BaseException:
            abandon(call, self._drop)
            raise
        finally:
            del self._calls[key]

    async def _relayed(self, node: int) -> Stream:
        stream = await self._take(COORDINATOR, self.timeout)
        try:
            await stream.write(StreamHeader(HeaderKind.RELAY, node).pack())
            await stream.read_header(HeaderKind.DONE)
        except BaseException:
            stream.abort()
            raise
        return stream

    def _keep(self, node: int, stream: Stream) -> None:
        idle = self._idle.setdefault(node, [])
        # Until raw TCP is given up, a WebSocket is not kept, so that raw TCP is tried again.
        if len(idle) >= _MAX_IDLE or (node == COORDINATOR and self._dialler.retries_tcp):
            self._drop(stream)
        else:
            idle.append(stream)
            stream.set_idle()

    def _discard_idle(self, node: int) -> None:
        for stream in self._idle.pop(node, ()):
            self._drop(stream)

    def _drop(self, stream: Stream) -> None:
        stream.abort()
        if dropped := self._reversed.get(stream):
            dropped.set()
