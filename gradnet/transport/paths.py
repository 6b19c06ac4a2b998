"""A peer's pipes to the reducers: dialled when the coordinator asks, and kept between steps."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncIterator
from typing import NamedTuple
from urllib.parse import urlsplit

from gradnet.errors import ConfigError, ProtocolError
from gradnet.protocol.messages import Welcome
from gradnet.protocol.traffic import COORDINATOR, Finding, Probe, Probed, Route
from gradnet.transport import routes
from gradnet.transport.client import Client
from gradnet.transport.failures import cause_of
from gradnet.transport.loop import together
from gradnet.transport.pipe import HEADER, Pipe
from gradnet.transport.tls import client_tls
from gradnet.transport.upgrade import Target, dial_pipe
from gradnet.values import Address, is_loopback

_MAX_ROUTES = 4096
_MAX_FAILURES = 2
_ECHO_BYTES = 64 * 1024
_WARM_UP = 0.4  # This part of an echo is left to TCP's slow start, and to shapers' bursts.


class Verified(NamedTuple):
    """How to make a request of a node that has shown its proof."""

    url: str
    tls: ssl.SSLContext | None
    headers: dict[str, str]


class Paths:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._coordinator = urlsplit(client.config.coordinator)
        self._routes: dict[int, Route] = {}
        self._idle: dict[int, Pipe] = {}
        self._link = ""
        self._limit = 0.0
        self._failures = 0  # In a row, of pipes to the coordinator.

    def use(self, welcome: Welcome) -> None:
        """Speak for this membership from now on."""
        self.close()
        self._failures = 0
        self._link, self._limit = welcome.link, welcome.heartbeat_timeout
        if not self._client.proxy:
            self._routes[COORDINATOR] = Route(COORDINATOR)

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].abort()
        self._routes = {}

    def _address_of(self, route: Route) -> Address:
        return Address(route.host or self._coordinator.hostname or "", route.port)

    async def verify(self, route: Route) -> Verified:
        """Raises `OSError` or `ProtocolError`."""
        target = self._target(route)
        async with asyncio.timeout(self._limit):
            pipe = await dial_pipe(target)
        pipe.abort()
        # By number, as a name may lead elsewhere the second time.
        url = f"{'https' if target.tls else 'http'}://{Address(pipe.far_host, route.port)}"
        return Verified(url, target.tls, target.headers)

    async def reaches_coordinator(self) -> bool:
        """Whether a pipe gets through. A proxy may pass nothing but HTTP and WebSockets."""
        try:
            self._keep(COORDINATOR, await self._take(COORDINATOR, self._limit))
        except (OSError, ProtocolError) as error:
            self._failures += 1
            if isinstance(error, ProtocolError) or self._failures >= _MAX_FAILURES:
                self._routes.pop(COORDINATOR, None)
            return False
        self._failures = 0
        return True

    @contextlib.asynccontextmanager
    async def request(self, node: int, step: int, attempt: int) -> AsyncIterator[Pipe]:
        """A pipe to `node` for one attempt. Raises `OSError` or `ProtocolError`."""
        pipe = await self._take(node, self._limit)
        try:
            await pipe.write(HEADER.pack(step, attempt))
            yield pipe
        except BaseException:
            pipe.abort()
            raise
        self._keep(node, pipe)

    async def probe(self, probe: Probe) -> Probed:
        self._routes |= {route.node: route for route in probe.routes if route.node != COORDINATOR}
        for node in [node for node in self._routes if node != COORDINATOR][:-_MAX_ROUTES]:
            del self._routes[node]
        self._idle = {node: pipe for node, pipe in self._idle.items() if not pipe.closed}
        findings = await asyncio.gather(*(self._examine(route, probe) for route in probe.routes))
        return Probed(probe.number, tuple(findings))

    async def _examine(self, route: Route, probe: Probe) -> Finding:
        try:
            if not probe.seconds and (old := self._idle.pop(route.node, None)):
                old.abort()  # It would tell nothing of the path as it is now.
            pipe = await self._take(route.node, probe.limit)
            try:
                rate = await _echo(pipe, probe.seconds) if probe.seconds else 0.0
                finding = Finding(route.node, None, pipe.round_trip, rate)
            except BaseException:
                pipe.abort()
                raise
        except (OSError, ProtocolError) as error:
            return Finding(route.node, f"{self._address_of(route)}: {cause_of(error)}")
        if probe.seconds:
            pipe.abort()
        else:
            self._keep(route.node, pipe)
        return finding

    async def _take(self, node: int, limit: float) -> Pipe:
        if (pipe := self._idle.pop(node, None)) and not pipe.closed:
            return pipe
        if not (route := self._routes.get(node)):
            raise ProtocolError("there is no way to dial it")
        async with asyncio.timeout(limit):
            return await dial_pipe(self._target(route))

    def _target(self, route: Route) -> Target:
        client, url = self._client, self._coordinator
        if route.node == COORDINATOR:
            address = Address(url.hostname or "", url.port or (443 if client.tls else 80))
            headers = {routes.LINK_HEADER: self._link, **client.bearer}
            return Target(address, client.tls, headers, routes.NO_PROOF, url.path, claimed=False)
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
        return Target(
            self._address_of(route), tls, {routes.TICKET_HEADER: route.ticket}, route.proof
        )

    def _keep(self, node: int, pipe: Pipe) -> None:
        if other := self._idle.get(node):
            other.abort()
        self._idle[node] = pipe
        pipe.rest()


async def _echo(pipe: Pipe, seconds: float) -> float:
    """The bytes a second that come back."""
    began, counted = time.perf_counter(), 0

    async def send() -> None:
        await pipe.write(HEADER.pack(0, 0))
        zeros = bytes(_ECHO_BYTES)
        while True:
            await pipe.write(zeros)
            await asyncio.sleep(0)

    async def receive() -> None:
        nonlocal counted
        view = memoryview(bytearray(4 * _ECHO_BYTES))
        while count := await pipe.read_into(view):
            counted += count * (time.perf_counter() > began + _WARM_UP * seconds)
        raise ConnectionResetError("the connection closed")

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await together(send(), receive())
    return counted / max(time.perf_counter() - began - _WARM_UP * seconds, 1e-3)
