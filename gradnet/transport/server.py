"""An HTTP server as every node runs it: one socket, a bearer token, and `/healthz`."""

import hmac
import ipaddress
import json
import os
import socket
from collections.abc import Iterable, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from pydantic_core import to_json

from gradnet.config import ServerConfig
from gradnet.errors import ConfigError
from gradnet.transport import forks
from gradnet.transport.routes import READ_BUFFER_BYTES
from gradnet.values import Address


class Server:
    """Binds at once, raising `ConfigError` if it can't, and serves from `start` to `stop`."""

    def __init__(self, address: Address, config: ServerConfig) -> None:
        self._token = config.token
        self._socket = forks.private(_bind(address, bool(config.token) or config.insecure))
        self.address = Address(address.host, self._socket.getsockname()[1])
        self._runner: web.AppRunner | None = None

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    @property
    def local_url(self) -> str:
        """The URL by which this machine reaches the server."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.address.host, self.address.host)
        return f"http://{self.address._replace(host=host)}"

    async def start(
        self, routes: Iterable[web.RouteDef], ticketed: Sequence[web.RouteDef] = ()
    ) -> None:
        """The `ticketed` routes are for other nodes, and check a ticket in place of the token."""
        exempt = [_healthz, *(route.handler for route in ticketed)]
        app = web.Application(middlewares=[_require(self._token, exempt)] if self._token else [])
        app.add_routes([web.get("/healthz", _healthz), *routes, *ticketed])
        self._runner = web.AppRunner(
            app,
            access_log=None,
            shutdown_timeout=0.5,
            read_bufsize=READ_BUFFER_BYTES,
            auto_decompress=False,
        )
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=1024).start()

    async def stop(self) -> None:
        if self._runner:
            await self._runner.cleanup()
        self._socket.close()


def json_response(value: object) -> web.Response:
    """A response of pydantic models or plain data. Infinity and NaN become `null`."""
    return web.Response(body=to_json(value, inf_nan_mode="null"), content_type="application/json")


def http_error(kind: type[web.HTTPError], reason: str) -> web.HTTPError:
    """An error to raise from a handler, with the body `{"error": reason}`."""
    return kind(text=json.dumps({"error": reason}), content_type="application/json")


def whole_number(text: str, what: str) -> int:
    """A number from a URL."""
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise http_error(web.HTTPBadRequest, f"{what} must be a whole number, not {text[:40]!r}")
    return int(text)


def attempt_in(request: web.Request) -> tuple[int, int]:
    """The step and the attempt in a request's path."""
    step, attempt = (whole_number(request.match_info[key], key) for key in ("step", "attempt"))
    return step, attempt


def cut(request: web.Request) -> None:
    """Drop a request's connection, with whatever is still unsent or unread."""
    if request.transport:
        request.transport.abort()


async def _healthz(request: web.Request) -> web.Response:
    return json_response({"status": "ok"})


def _require(token: str, exempt: Sequence[object]) -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
        if request.match_info.handler not in exempt and not (
            matches and scheme.lower() == "bearer"
        ):
            error = http_error(web.HTTPUnauthorized, "the token is missing or wrong")
            error.headers["WWW-Authenticate"] = "Bearer"
            raise error
        return await handler(request)

    return middleware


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
        return socket.create_server(where, family=family, dualstack_ipv6=both)
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno else str(error)
        raise ConfigError(f"can't listen on {address}: {cause}") from None
