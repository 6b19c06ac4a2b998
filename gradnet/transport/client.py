"""Requests to a coordinator: with its token, over TLS if it has that, and through any proxy."""

import asyncio
import contextlib
import json
import logging
import random
import socket
import ssl
import weakref
from collections.abc import Awaitable, Callable
from functools import cache
from http import HTTPStatus
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import aiohttp

from gradnet.config import ClientConfig
from gradnet.errors import AuthenticationError, GradnetError, UnreachableError
from gradnet.protocol.fields import printable
from gradnet.transport import forks
from gradnet.transport.failures import NETWORK_ERRORS, cause_of, distrust_in
from gradnet.transport.proxies import proxy_for, without_password
from gradnet.transport.routes import READ_BUFFER_BYTES
from gradnet.transport.tls import client_tls
from gradnet.values import is_loopback

log = logging.getLogger("gradnet.transport")

T = TypeVar("T")

_QUIET_SECONDS = 12.0  # Above the default connect_timeout, whose error says as much.
_HANG_UP_POLLS = 40
_TOKEN = "set GRADNET_TOKEN to the same as there"
_SCHEME = ". If it serves TLS, its URL begins with https://"
_CLIENT_CERTIFICATE = ". If it wants a client certificate, give one of its CA with tls_cert"


class Client:
    """Use it with `async with`. It sets no time limits: a transfer may take as long as it moves."""

    def __init__(self, config: ClientConfig) -> None:
        self.config = config
        self.proxy = proxy_for(config.coordinator)
        self.tls: ssl.SSLContext | None = None
        if config.encrypted:
            self.tls = client_tls(config, config.tls_ca, config.tls_fingerprint)
        self.bearer = {"Authorization": f"Bearer {config.token}"} if config.token else {}
        """For the coordinator. No other node ever gets the token."""
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=self._new_socket),
            skip_auto_headers=("Accept", "Accept-Encoding"),
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=READ_BUFFER_BYTES,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=[_raise_refusals],
        )

    async def __aenter__(self) -> Self:
        if self.config.token and not self.tls:
            _warn_if_remote(self.config.coordinator)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.session.close()
        if self.tls:
            await self._hang_up()

    def options(self, headers: dict[str, str] | None = None) -> dict[str, Any]:
        """The keywords for a request of `session` to the coordinator."""
        return {
            "headers": self.bearer | (headers or {}),
            "ssl": self.tls or True,
            "proxy": self.proxy,
        }

    async def get_json(self, path: str, seconds: float = 10, retry: bool = False) -> Any:
        """Ask one of the monitoring routes."""

        async def request() -> Any:
            async with self.session.get(self.config.coordinator + path, **self.options()) as reply:
                try:
                    return json.loads(await reply.read())
                except ValueError:
                    raise self._failure(ValueError("the answer was not JSON")) from None

        return await self.keep_trying(request, seconds, retry)

    async def keep_trying(
        self,
        request: Callable[[], Awaitable[T]],
        seconds: float,
        retry: bool = True,
        grace: float | None = None,
    ) -> T:
        """Make a first request, repeating it for `seconds` while the coordinator may be starting.

        With `grace`, a coordinator has answered at this URL before, so any error status may pass.
        The next one waits for its members for so many seconds, and the pauses stay well below that.
        """
        last: BaseException = TimeoutError()
        pause = 0.02

        def announce() -> None:
            log.warning("%s; trying for up to %g s", self._failure(last), seconds)

        announcement = asyncio.get_running_loop().call_later(_QUIET_SECONDS, announce)
        try:
            async with asyncio.timeout(seconds):
                while True:
                    try:
                        return await request()
                    except GradnetError:  # Some of these are also network errors.
                        raise
                    except NETWORK_ERRORS as error:
                        last = error
                    # A server that has said no won't change its mind, but a proxy's 5xx may pass.
                    status = getattr(last, "status", HTTPStatus.INTERNAL_SERVER_ERROR)
                    passing = grace or (status >= 500 and not distrust_in(last))
                    if not retry or not passing or status == HTTPStatus.UNAUTHORIZED:
                        break
                    await asyncio.sleep(random.uniform(pause / 2, pause))
                    pause = min(pause * 1.5, 0.5, grace / 5 if grace else 0.5)
        except TimeoutError:
            pass
        finally:
            announcement.cancel()
        raise self._failure(last) from None

    def _new_socket(self, address: tuple[Any, ...]) -> socket.socket:
        self._sockets.add(sock := forks.private_socket(address))
        return sock

    async def _hang_up(self) -> None:
        """A closed WebSocket still waits for the end of TLS. If Windows' loop stops meanwhile,
        Python 3.11 crashes as it exits."""
        for sock in self._sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        for _ in range(_HANG_UP_POLLS):
            if all(sock.fileno() < 0 for sock in self._sockets):
                return
            await asyncio.sleep(0.005)

    def _failure(self, error: BaseException) -> GradnetError:
        """What to raise when a first request has failed."""
        config = self.config
        url = config.coordinator + (f" by {without_password(self.proxy)}" if self.proxy else "")
        if why := distrust_in(error):
            cure = (
                ""
                if config.tls_fingerprint
                else "; name its CA with tls_ca, or set tls_fingerprint to what it printed at start"
            )
            return AuthenticationError(f"the certificate at {url} is not trusted: {why}{cure}")
        if isinstance(error, aiohttp.ClientHttpProxyError | aiohttp.ClientProxyConnectionError):
            cause = f"the proxy failed: {cause_of(error)}. NO_PROXY names hosts to dial directly"
        elif getattr(error, "status", None) == HTTPStatus.UNAUTHORIZED:
            what = "refused the token" if config.token else "needs a token"
            return AuthenticationError(f"the coordinator at {url} {what}; {_TOKEN}")
        elif isinstance(error, RefusedError) and error.status == HTTPStatus.FORBIDDEN:
            return AuthenticationError(f"the coordinator at {url} refuses: {error.message}")
        elif isinstance(error, aiohttp.ClientResponseError):
            cause = f"the answer was HTTP {error.status}"
            cause += f": {error.message}" if isinstance(error, RefusedError) else ""
        else:
            cause = cause_of(error)
            hung_up = isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientOSError)
            if hung_up and not isinstance(error, aiohttp.ClientConnectorError):
                cause += _CLIENT_CERTIFICATE if self.tls else _SCHEME
        return UnreachableError(f"no coordinator at {url}: {cause}")


class RefusedError(aiohttp.ClientResponseError):
    """An error status, with the reason that a gradnet node gave."""


async def get_json(
    config: ClientConfig, path: str, seconds: float = 10, retry: bool = False
) -> Any:
    async with Client(config) as client:
        return await client.get_json(path, seconds, retry)


@cache  # Once is enough, also for `gradnet stats --watch`.
def _warn_if_remote(url: str) -> None:
    if not is_loopback(urlsplit(url).hostname or ""):
        log.warning(
            "the token travels unencrypted to %s. Unless that network is private, start the "
            "coordinator with --tls-self-signed or --tls-cert",
            url,
        )


async def _raise_refusals(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """A redirect counts as one, too: it would take the link's secret elsewhere."""
    response = await send(request)
    if response.status < HTTPStatus.MULTIPLE_CHOICES:
        return response
    kind: type[aiohttp.ClientResponseError]
    try:
        kind, reason = RefusedError, str(json.loads(await response.content.read(4096))["error"])
    except (ValueError, KeyError, TypeError, RecursionError):
        kind, reason = aiohttp.ClientResponseError, response.reason or ""
    finally:
        response.close()
    raise kind(response.request_info, (), status=response.status, message=printable(reason))
