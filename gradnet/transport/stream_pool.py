"""A node's streams to other nodes: dialled when they are needed, and kept between requests.

A stream is raw TCP, which an HTTP upgrade begins. If that keeps failing at the coordinator, a proxy
is probably in the way, and streams to the coordinator use WebSockets instead.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

from gradnet.errors import ConfigError, ProtocolError
from gradnet.protocol.fields import COORDINATOR, Finding, Route
from gradnet.protocol.messages import Probe, Probed, Welcome
from gradnet.settings.values import Address, is_loopback
from gradnet.transport import routes
from gradnet.transport.client import Client
from gradnet.transport.failures import cause_of
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.loop import together
from gradnet.transport.stream import STREAM_ERRORS, Stream
from gradnet.transport.tcp import DialAddress, dial_tcp
from gradnet.transport.tls import client_tls
from gradnet.transport.websocket import dial_websocket

_MAX_ROUTES = 4096
_MAX_IDLE = 2  # To one node: a peer may fetch results while it exchanges a share.
_MAX_TCP_FAILURES = 2
_ECHO_BYTES = 64 * 1024
_UNCOUNTED_FRACTION = 0.4  # Of an echo's time. TCP's slow start and shapers' bursts fall in it.


class StreamPool:
    def __init__(self, client: Client) -> None:
        self.timeout = 0.0
        """The seconds for which a node may fail to answer."""
        self._client = client
        self._coordinator = urlsplit(client.config.coordinator)
        self._routes: dict[int, Route] = {}
        self._idle: dict[int, list[Stream]] = {}
        self._channel_header: dict[str, str] = {}
        self._tcp_failures = 0  # In a row, at the coordinator.

    def start(self, welcome: Welcome) -> None:
        """Dial all further streams as the member that got this `Welcome`."""
        self.close()
        self._channel_header = {routes.CHANNEL_HEADER: welcome.channel_id}
        self.timeout = welcome.heartbeat_timeout
        self._tcp_failures = _MAX_TCP_FAILURES if self._client.proxy else 0
        self._routes[COORDINATOR] = Route(COORDINATOR)

    def close(self) -> None:
        for node in list(self._idle):
            self._discard_idle(node)
        self._routes = {}

    def add_routes(self, *found: Route) -> None:
        """Note how to reach some nodes, as the coordinator has told it."""
        self._routes |= {route.node: route for route in found if route.node != COORDINATOR}
        for node in [node for node in self._routes if node != COORDINATOR][:-_MAX_ROUTES]:
            del self._routes[node]

    @contextlib.asynccontextmanager
    async def request(self, node: int, header: StreamHeader) -> AsyncIterator[Stream]:
        """A stream to `node` on which `header` has been sent. Raises `STREAM_ERRORS`.

        The stream serves the next request too, unless the block ends with an exception.
        """
        stream = await self._take(node, self.timeout)
        try:
            await stream.write(header.pack())
            yield stream
        except BaseException:
            stream.abort()
            raise
        self._keep(node, stream)

    async def probe(self, probe: Probe) -> Probed:
        self.add_routes(*probe.routes)
        for node in [node for node, idle in self._idle.items() if all(s.closed for s in idle)]:
            self._discard_idle(node)
        findings = await asyncio.gather(*(self._probe_one(route, probe) for route in probe.routes))
        return Probed(probe.number, tuple(findings))

    async def _probe_one(self, route: Route, probe: Probe) -> Finding:
        try:
            if not probe.seconds:  # An old stream would tell nothing of the path as it is now.
                self._discard_idle(route.node)
            stream = await self._take(route.node, probe.limit)
            rate = await _echo(stream, probe.seconds) if probe.seconds else 0.0
        except STREAM_ERRORS as error:
            return Finding(route.node, f"{self._address_of(route)}: {cause_of(error)}")
        if not probe.seconds:
            self._keep(route.node, stream)
        return Finding(route.node, None, stream.round_trip, rate)

    async def _take(self, node: int, limit: float) -> Stream:
        while idle := self._idle.get(node):
            if not (stream := idle.pop()).closed:
                return stream
            stream.abort()
        if not (route := self._routes.get(node)):
            raise ProtocolError("there is no way to dial it")
        if node == COORDINATOR:
            return await self._dial_coordinator(limit)
        address, config = self._address_of(route), self._client.config
        allow_clear_text = not config.encrypted and (config.insecure or is_loopback(address.host))
        if not (route.fingerprint or allow_clear_text):
            raise ProtocolError("it serves no TLS, and this peer needs that (tls_self_signed)")
        try:
            tls = client_tls(config, None, route.fingerprint) if route.fingerprint else None
        except ConfigError as error:  # The file may be in the middle of being replaced.
            raise ProtocolError(str(error)) from None
        target = DialAddress(address, tls, {routes.TICKET_HEADER: route.ticket}, route.proof)
        async with asyncio.timeout(limit):
            return await dial_tcp(target)

    async def _dial_coordinator(self, limit: float) -> Stream:
        client, url = self._client, self._coordinator
        if self._tcp_failures < _MAX_TCP_FAILURES:
            address = Address(url.hostname or "", url.port or (443 if client.tls else 80))
            headers = self._channel_header | client.bearer
            proof, confirm = routes.COORDINATOR_PROOF, None if client.tls else client.confirm
            target = DialAddress(address, client.tls, headers, proof, url.path, confirm)
            try:
                async with asyncio.timeout(limit):
                    stream = await dial_tcp(target._replace(untrusted=False))
            except STREAM_ERRORS:
                self._tcp_failures += 1
            else:
                self._tcp_failures = 0
                return stream
        async with asyncio.timeout(limit):
            return await dial_websocket(client, self._channel_header)

    def _address_of(self, route: Route) -> Address:
        return Address(route.host or self._coordinator.hostname or "", route.port)

    def _keep(self, node: int, stream: Stream) -> None:
        idle = self._idle.setdefault(node, [])
        # Until raw TCP is given up, a WebSocket is not kept, so that raw TCP is tried again.
        retry_tcp = node == COORDINATOR and 0 < self._tcp_failures < _MAX_TCP_FAILURES
        if retry_tcp or len(idle) >= _MAX_IDLE:
            stream.abort()
        else:
            idle.append(stream)
            stream.set_idle()

    def _discard_idle(self, node: int) -> None:
        for stream in self._idle.pop(node, ()):
            stream.abort()


async def _echo(stream: Stream, seconds: float) -> float:
    """Measure the bytes a second that come back. An echo has no end, so this aborts the stream."""
    counted, count_from = 0, time.perf_counter() + _UNCOUNTED_FRACTION * seconds

    async def send() -> None:
        await stream.write(StreamHeader(HeaderKind.ECHO).pack())
        zeros = bytes(_ECHO_BYTES)
        while True:
            await stream.write(zeros)
            await asyncio.sleep(0)

    async def receive() -> None:
        nonlocal counted
        view = memoryview(bytearray(4 * _ECHO_BYTES))
        while count := await stream.read_into(view):
            if time.perf_counter() > count_from:
                counted += count
        raise ConnectionResetError("the connection closed")

    with contextlib.ExitStack() as stack, contextlib.suppress(TimeoutError):
        stack.callback(stream.abort)
        async with asyncio.timeout(seconds):
            await together(send(), receive())
    return counted / max(time.perf_counter() - count_from, 1e-3)
