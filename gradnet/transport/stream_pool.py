"""A node's streams to other nodes: dialled when they are needed, and kept between requests."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

from gradnet.errors import ConfigError, ProtocolError
from gradnet.protocol.messages import Welcome
from gradnet.protocol.traffic import COORDINATOR, Finding, Probe, Probed, Route
from gradnet.settings.values import Address, is_loopback
from gradnet.transport import routes
from gradnet.transport.client import Client
from gradnet.transport.failures import cause_of
from gradnet.transport.loop import together
from gradnet.transport.stream import STREAM_ERRORS, Header, Kind, Stream
from gradnet.transport.tls import client_tls
from gradnet.transport.upgrade import DialAddress, dial_tcp
from gradnet.transport.websocket import dial_websocket

_MAX_ROUTES = 4096
_MAX_IDLE = 2  # To one node: a peer may fetch results while it exchanges a share.
_MAX_FAILED_UPGRADES = 2
_ECHO_BYTES = 64 * 1024
_WARM_UP = 0.4  # This part of an echo is left to TCP's slow start, and to shapers' bursts.


class StreamPool:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._coordinator = urlsplit(client.config.coordinator)
        self._routes: dict[int, Route] = {}
        self._idle: dict[int, list[Stream]] = {}
        self._channel_header: dict[str, str] = {}
        self._limit = 0.0
        self._failed_upgrades = 0  # In a row, at the coordinator.

    def use(self, welcome: Welcome) -> None:
        """Speak for this membership from now on."""
        self.close()
        self._channel_header, self._limit = (
            {routes.CHANNEL_HEADER: welcome.channel_id},
            welcome.heartbeat_timeout,
        )
        self._failed_upgrades = _MAX_FAILED_UPGRADES if self._client.proxy else 0
        self._routes[COORDINATOR] = Route(COORDINATOR)

    def close(self) -> None:
        for node in list(self._idle):
            self._discard_idle(node)
        self._routes = {}

    def learn(self, *found: Route) -> None:
        """Take the coordinator's word on how to reach some nodes."""
        self._routes |= {route.node: route for route in found if route.node != COORDINATOR}
        for node in [node for node in self._routes if node != COORDINATOR][:-_MAX_ROUTES]:
            del self._routes[node]

    @contextlib.asynccontextmanager
    async def request(self, node: int, header: Header) -> AsyncIterator[Stream]:
        """A stream to `node` on which `header` has been sent. Raises `STREAM_ERRORS`.

        The stream serves the next request too, unless the block ends with an exception.
        """
        stream = await self._take(node, self._limit)
        try:
            await stream.write(header.pack())
            yield stream
        except BaseException:
            stream.abort()
            raise
        self._keep(node, stream)

    async def probe(self, probe: Probe) -> Probed:
        self.learn(*probe.routes)
        for node in [node for node, idle in self._idle.items() if all(s.closed for s in idle)]:
            self._discard_idle(node)
        findings = await asyncio.gather(*(self._examine(route, probe) for route in probe.routes))
        return Probed(probe.number, tuple(findings))

    async def _examine(self, route: Route, probe: Probe) -> Finding:
        try:
            if not probe.seconds:  # An old stream would tell nothing of the path as it is now.
                self._discard_idle(route.node)
            stream = await self._take(route.node, probe.limit)
            try:
                rate = await _echo(stream, probe.seconds) if probe.seconds else 0.0
                finding = Finding(route.node, None, stream.round_trip, rate)
            except BaseException:
                stream.abort()
                raise
        except STREAM_ERRORS as error:
            return Finding(route.node, f"{self._address_of(route)}: {cause_of(error)}")
        if probe.seconds:
            stream.abort()
        else:
            self._keep(route.node, stream)
        return finding

    async def _take(self, node: int, limit: float) -> Stream:
        while idle := self._idle.get(node):
            if not (stream := idle.pop()).closed:
                return stream
            stream.abort()
        if not (route := self._routes.get(node)):
            raise ProtocolError("there is no way to dial it")
        if node == COORDINATOR:
            return await self._dial_coordinator(route, limit)
        async with asyncio.timeout(limit):
            return await dial_tcp(self._target(route))

    async def _dial_coordinator(self, route: Route, limit: float) -> Stream:
        """On a bare connection if that gets through. A proxy may pass nothing but WebSockets."""
        if self._failed_upgrades < _MAX_FAILED_UPGRADES:
            try:
                async with asyncio.timeout(limit):
                    stream = await dial_tcp(self._target(route))
            except STREAM_ERRORS:
                self._failed_upgrades += 1
            else:
                self._failed_upgrades = 0
                return stream
        async with asyncio.timeout(limit):
            return await dial_websocket(self._client, self._channel_header)

    def _address_of(self, route: Route) -> Address:
        return Address(route.host or self._coordinator.hostname or "", route.port)

    def _target(self, route: Route) -> DialAddress:
        client, url = self._client, self._coordinator
        if route.node == COORDINATOR:
            address = Address(url.hostname or "", url.port or (443 if client.tls else 80))
            headers = self._channel_header | client.bearer
            target = DialAddress(
                address, client.tls, headers, routes.NO_PROOF, url.path, claimed=False
            )
            return target if client.tls else target._replace(confirm=client.confirm)
        config = client.config
        clear = not config.encrypted and (
            config.insecure or is_loopback(self._address_of(route).host)
        )
        if not (route.fingerprint or clear):
            raise ProtocolError("it serves no TLS, and this peer needs that (tls_self_signed)")
        try:
            tls = client_tls(client.config, None, route.fingerprint) if route.fingerprint else None
        except ConfigError as error:  # The file may be in the middle of being replaced.
            raise ProtocolError(str(error)) from None
        return DialAddress(
            self._address_of(route), tls, {routes.TICKET_HEADER: route.ticket}, route.proof
        )

    def _keep(self, node: int, stream: Stream) -> None:
        idle = self._idle.setdefault(node, [])
        # After one failed upgrade the WebSocket is not kept, so that the faster way gets its try.
        stopgap = node == COORDINATOR and 0 < self._failed_upgrades < _MAX_FAILED_UPGRADES
        if stopgap or len(idle) >= _MAX_IDLE:
            stream.abort()
        else:
            idle.append(stream)
            stream.rest()

    def _discard_idle(self, node: int) -> None:
        for stream in self._idle.pop(node, ()):
            stream.abort()


async def _echo(stream: Stream, seconds: float) -> float:
    """The bytes a second that come back."""
    began, counted = time.perf_counter(), 0

    async def send() -> None:
        await stream.write(Header(Kind.ECHO).pack())
        zeros = bytes(_ECHO_BYTES)
        while True:
            await stream.write(zeros)
            await asyncio.sleep(0)

    async def receive() -> None:
        nonlocal counted
        view = memoryview(bytearray(4 * _ECHO_BYTES))
        while count := await stream.read_into(view):
            counted += count * (time.perf_counter() > began + _WARM_UP * seconds)
        raise ConnectionResetError("the connection closed")

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await together(send(), receive())
    return counted / max(time.perf_counter() - began - _WARM_UP * seconds, 1e-3)
