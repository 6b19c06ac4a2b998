"""Dials one stream: to the coordinator, or to another node's port.

A stream is raw TCP, which an HTTP upgrade begins. If that keeps failing at the coordinator, a proxy
is probably in the way, and streams to the coordinator use WebSockets instead.
"""

import asyncio
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from gradnet.errors import ConfigError, ProtocolError
from gradnet.protocol.fields import Route
from gradnet.settings.values import Address, is_loopback
from gradnet.transport import routes
from gradnet.transport.client import Client
from gradnet.transport.failures import cause_of
from gradnet.transport.stream import STREAM_ERRORS, Stream
from gradnet.transport.tcp import DialAddress, dial_tcp
from gradnet.transport.tls import client_tls
from gradnet.transport.websocket import dial_websocket

_MAX_TCP_FAILURES = 2
_DIAL_ERRORS = (*STREAM_ERRORS, ConfigError)  # A certificate's file may be being replaced.


class Dialler:
    """Dials as the member that has `channel_id`. The methods raise `STREAM_ERRORS`."""

    def __init__(self, client: Client, channel_id: str) -> None:
        self._client = client
        self._coordinator = urlsplit(client.config.coordinator)
        self._channel_header = {routes.CHANNEL_HEADER: channel_id}
        self._tcp_failures = _MAX_TCP_FAILURES if client.proxy else 0  # In a row.

    @property
    def retries_tcp(self) -> bool:
        """Whether raw TCP has failed at the coordinator, and is not given up yet."""
        return 0 < self._tcp_failures < _MAX_TCP_FAILURES

    async def coordinator(self, limit: float) -> Stream:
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

    async def node(self, route: Route, limit: float) -> Stream:
        """Dial all of the route's hosts at once. An error names the first one's address."""
        if not route.hosts:
            raise ProtocolError("there is no address at which to dial it")
        dials = [asyncio.create_task(self._host(route, host, limit)) for host in route.hosts]
        try:
            await until_one_succeeds(dials)
            best = next(filter(has_succeeded, dials), dials[0])
            dials.remove(best)
            return best.result()
        finally:
            for dial in dials:
                abandon(dial, lambda stream: stream.abort())

    async def _host(self, route: Route, host: str, limit: float) -> Stream:
        address = Address(host or self._coordinator.hostname or "", route.port)
        config, pin = self._client.config, route.fingerprint
        allow_clear_text = not config.encrypted and (config.insecure or is_loopback(address.host))
        try:
            if not (pin or allow_clear_text):
                raise ProtocolError("it serves no TLS, and this peer needs that (tls_self_signed)")
            tls = client_tls(config, None, pin) if pin else None
            target = DialAddress(address, tls, {routes.TICKET_HEADER: route.ticket}, route.proof)
            async with asyncio.timeout(limit):
                return await dial_tcp(target)
        except _DIAL_ERRORS as error:
            raise ProtocolError(f"{address}: {cause_of(error)}") from None


def has_succeeded(dial: "asyncio.Future[Stream]") -> bool:
    return dial.done() and not (dial.cancelled() or dial.exception())


async def until_one_succeeds(dials: "Collection[asyncio.Task[Stream]]") -> None:
    """Or until all have failed."""
    while not any(map(has_succeeded, dials)) and (pending := [d for d in dials if not d.done()]):
        await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)


def abandon(dial: "asyncio.Future[Stream]", drop: Callable[[Stream], object]) -> None:
    """Cancel `dial`, and `drop` the stream that it may give even so."""

    def ended(_: object) -> None:
        if has_succeeded(dial):
            drop(dial.result())

    dial.cancel()
    dial.add_done_callback(ended)
