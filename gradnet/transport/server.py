"""An HTTP server as every node runs it: one socket, TLS, a guard on each route, and `/healthz`."""

import ipaddress
import logging
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from gradnet.config import ServerConfig
from gradnet.errors import ConfigError
from gradnet.transport import forks
from gradnet.transport.door import Door
from gradnet.transport.failures import cause_of
from gradnet.transport.guard import Check, Guard
from gradnet.transport.responses import http_error, json_response
from gradnet.transport.routes import READ_BUFFER_BYTES
from gradnet.transport.tls import server_tls
from gradnet.values import Address

_MAX_HEADERS, _MAX_HEADER_BYTES = 40, 4096  # Each stranger can make a node hold so much.
_IDLE_SECONDS = 75.0  # Between two requests on one connection.


class Server:
    """Binds at once, raising `ConfigError` if it can't, and serves from `start` to `stop`.

    With `encrypted` it serves TLS even if `config` doesn't ask for that. It keeps a certificate
    that it has generated in `directory`.
    """

    def __init__(
        self,
        address: Address,
        config: ServerConfig,
        encrypted: bool = False,
        directory: Path | None = None,
    ) -> None:
        self.tls = server_tls(config, encrypted, directory)
        self.guard = Guard(config, address.host)
        self._config = config
        guarded = bool(config.token or config.tls_client_ca) or config.insecure
        self._socket = forks.private(_bind(address, guarded))
        self.address = Address(address.host, self._socket.getsockname()[1])
        self._scheme = "https" if self.tls else "http"
        self._checks: dict[object, Check] = {}
        self._runner: web.AppRunner | None = None
        self._door: Door | None = None

    @property
    def url(self) -> str:
        return f"{self._scheme}://{self.address}"

    @property
    def local_url(self) -> str:
        """The URL by which this machine reaches the server."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.address.host, self.address.host)
        return f"{self._scheme}://{self.address._replace(host=host)}"

    async def start(self, routes: Mapping[Check, Iterable[web.RouteDef]]) -> None:
        """Serve each route to the requests that pass its check."""
        self.app = web.Application(middlewares=[web.middleware(self._admit())])
        self.app.router.add_get("/healthz", _healthz)
        for check, group in routes.items():
            self._checks |= dict.fromkeys(
                (route.handler for route in self.app.add_routes(group)), check
            )
        self._runner = web.AppRunner(
            self.app,
            access_log=None,
            logger=_quiet,
            shutdown_timeout=0.5,
            keepalive_timeout=_IDLE_SECONDS,
            max_headers=_MAX_HEADERS,
            max_field_size=_MAX_HEADER_BYTES,
            read_bufsize=READ_BUFFER_BYTES,
            auto_decompress=False,
        )
        await self._runner.setup()
        assert self._runner.server
        context = self.tls.context if self.tls else None
        self._door = Door(self._socket, self._runner.server, context, self._config)

    async def stop(self) -> None:
        if self._door:
            await self._door.close()
        self._socket.close()
        if self._runner:
            await self._runner.cleanup()

    def _admit(self) -> Middleware:
        async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
            route = request.match_info.handler
            if route is _healthz:
                return await handler(request)
            try:
                self._checks.get(route, self.guard.monitor)(request)
                # Monitors stay among the strangers, so that they can't take the members' room.
                passing = self.guard.is_monitor(request)
                if not passing and self._door and not self._door.vouch(request.protocol):
                    reason = f"this node has its max_connections of {self._config.max_connections}"
                    raise http_error(web.HTTPServiceUnavailable, reason)
            except web.HTTPError as refusal:
                refusal.force_close()
                raise
            response = await handler(request)
            if passing:
                response.force_close()
            return response

        return admit


async def _healthz(request: web.Request) -> web.Response:
    response = json_response({"status": "ok"})
    response.force_close()  # It shows no token, so its connection would soon be cut.
    return response


def _worth_logging(record: logging.LogRecord) -> bool:
    """Anyone can send a malformed request, and aiohttp would quote it, with any token in it."""
    return not (
        record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | UnicodeError)
    )


_quiet = logging.getLogger("gradnet.transport.http")
_quiet.addFilter(_worth_logging)


def _bind(address: Address, may_be_public: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        family, _, _, _, where = min(found, key=lambda entry: entry[0])  # IPv4 if there are both.
    except (socket.gaierror, UnicodeError):
        raise ConfigError(f"can't listen on {address}: no such host") from None
    if not may_be_public and not ipaddress.ip_address(where[0]).is_loopback:
        raise ConfigError(
            f"won't listen on {address} without a token, as other machines can reach it; "
            "set GRADNET_TOKEN, or accept the risk with --insecure"
        )
    both = address.host == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(where, family=family, backlog=1024, dualstack_ipv6=both)
    except OSError as error:
        raise ConfigError(f"can't listen on {address}: {cause_of(error)}") from None
