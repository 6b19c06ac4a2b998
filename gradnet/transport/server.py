"""An HTTP server as every node runs it: one socket, TLS, a guard on each route, and `/healthz`."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from gradnet.errors import ConfigError
from gradnet.settings.models import CoordinatorConfig, ServerConfig
from gradnet.settings.security import Invitation
from gradnet.settings.values import EVERY_INTERFACE, Address, is_loopback
from gradnet.transport import forks, home, invitations, proof
from gradnet.transport.acceptor import Acceptor
from gradnet.transport.failures import cause_of
from gradnet.transport.guard import Check, Guard, needs_token
from gradnet.transport.responses import http_error, json_response
from gradnet.transport.routes import READ_BUFFER_BYTES
from gradnet.transport.tls import Serving, server_tls

_MAX_HEADERS, _MAX_HEADER_BYTES = 40, 4096  # Each stranger can make a node hold so much.
_IDLE_SECONDS = 75.0  # Between two requests on one connection.


class Server:
    """Binds at once, raising `ConfigError` if it can't, and serves from `start` to `stop`.

    A server that other machines can reach serves TLS, unless `insecure` is set. With `encrypted`,
    any server does. Such a server still takes clear text for `/healthz` and from loopback, unless
    `config` itself asks for TLS. A coordinator that serves clear text takes TLS too, for callers
    that can't tell whose port they dial. What is generated is kept in `directory`.
    """

    def __init__(
        self,
        address: Address,
        config: ServerConfig,
        encrypted: bool = False,
        directory: Path | None = None,
    ) -> None:
        self._config = config
        self._coordinator = config if isinstance(config, CoordinatorConfig) else None
        self.tls_only = bool(config.tls_cert or config.tls_self_signed or config.tls_client_ca)
        self.tls: Serving | None = None
        """Unless its URL is http://."""
        self.invitation: Invitation | None = None
        """That of a coordinator which has made its own token."""
        with contextlib.ExitStack() as held:
            self._socket = held.enter_context(forks.private(_bind(address)))
            host, port = self._socket.getsockname()[:2]
            self.address = Address(address.host, port)
            self._secure(address, host, encrypted, directory)
            if self._coordinator and not self.tls_only:
                for own in _loopback_hosts(host):
                    held.enter_context(home.listening_at(Address(own, port)))
            self._held = held.pop_all()
        self._checks: dict[object, Check] = {}
        self._proving = asyncio.Lock()
        self._runner: web.AppRunner | None = None
        self._acceptor: Acceptor | None = None

    def _secure(self, asked: Address, bound: str, encrypted: bool, directory: Path | None) -> None:
        """Settle the tokens and the certificate."""
        config, advertise = self._config, getattr(self._config, "advertise", None)
        public = not ipaddress.ip_address(bound).is_loopback
        if advertise and (self._coordinator or not is_loopback(advertise.host)):
            public = True
        made = local = None
        if self._coordinator and needs_token(config) and not config.token:
            if public:
                directory = directory or (invitations.folder_of(asked.port) if asked.port else None)
                made = invitations.token_in(directory) if directory else home.new_token()
                with contextlib.suppress(ConfigError):  # The invitation will do without it.
                    local = home.local_token()
            else:
                local = home.local_token()
        self.guard = Guard(config, asked.host, public, made, local)
        encrypted = encrypted or (public and not config.insecure)
        if config.tls_client_ca and not (encrypted or config.tls_cert or config.tls_self_signed):
            raise ConfigError("tls_client_ca needs tls_cert or tls_self_signed")
        if encrypted or self.tls_only:
            self.tls = server_tls(config, directory)
        if made and self.tls:
            dialled = invitations.address_to_dial(self.address, advertise)
            self.invitation = Invitation(dialled, made, self.tls.fingerprint)
        if self._coordinator and public:
            invitations.remember(self.invitation, asked.port, self._coordinator.state_dir)

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.address}"

    @property
    def local_url(self) -> str:
        """The URL by which this machine reaches the server."""
        host = EVERY_INTERFACE.get(self.address.host, self.address.host)
        clear = not self.tls or (is_loopback(host) and not self.tls_only)
        return f"{'http' if clear else 'https'}://{self.address._replace(host=host)}"

    @cached_property
    def _any_tls(self) -> Serving:
        """If it serves clear text, a certificate is generated only once a caller wants TLS."""
        return self.tls or server_tls(self._config, None)

    async def start(self, routes: Mapping[Check, Iterable[web.RouteDef]]) -> None:
        """Serve each route to the requests that pass its check."""
        self.app = web.Application(middlewares=[web.middleware(self._admit())])
        self.app.router.add_get("/healthz", _healthz)
        if self._coordinator:
            self.app.router.add_get(proof.ROUTE, self._prove)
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
        tls = (lambda: self._any_tls.context) if self.tls or self._coordinator else None
        self._acceptor = Acceptor(
            self._socket, self._runner.server, tls, self._config, not self.tls_only
        )

    async def stop(self) -> None:
        with self._held:
            if self._acceptor:
                await self._acceptor.close()
        if self._runner:
            await self._runner.cleanup()

    async def _prove(self, request: web.Request) -> web.Response:
        """See `proof.py`. In clear text, the answer only tells that clear text is welcome."""
        tokens = self.guard.tokens_for(request) if request.secure else []
        if (config := self._config).tls_cert and not config.tls_self_signed:
            # A CA or a pin vouches for it, so the user's own tokens needn't be open to guessing.
            tokens = [each for each in tokens if each not in (config.token, config.monitor_token)]
        async with self._proving:  # Each proof takes 32 MiB, once.
            proofs = [await proof.proof_of(self._any_tls.fingerprint, token) for token in tokens]
        response = json_response({"proofs": proofs})
        response.force_close()
        return response

    def _refuse_clear_text(self, request: web.Request) -> None:
        # A tunnel's callers seem to be on loopback too, but they have dialled another host. As
        # one may have dialled its own end of a tunnel, none is told that clear text is welcome.
        local = is_loopback(request.remote or "") and request.path != proof.ROUTE
        local = local and _dialled_loopback(request)
        if request.secure or not self.tls or local or self._config.insecure:
            return
        if request.path == "/":  # Someone has typed the address into a browser.
            with contextlib.suppress(ValueError):
                raise web.HTTPTemporaryRedirect(f"https://{request.host}/")
        reason = "it is encrypted; use https://, or set insecure on both sides for clear text"
        raise http_error(web.HTTPForbidden, reason)

    def _admit(self) -> Middleware:
        async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
            route = request.match_info.handler
            if route is _healthz:
                return await handler(request)
            try:
                self._refuse_clear_text(request)
                if route == self._prove:
                    return await handler(request)
                self._checks.get(route, self.guard.monitor)(request)
                # Monitors stay among the strangers, so that they can't take the members' room.
                passing = self.guard.is_monitor(request)
                if not passing and self._acceptor and not self._acceptor.vouch(request.protocol):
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


def _dialled_loopback(request: web.Request) -> bool:
    with contextlib.suppress(ValueError):
        host = urlsplit(f"//{request.host}").hostname or ""
        return is_loopback(host) or host in EVERY_INTERFACE
    return False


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


def _loopback_hosts(bound: str) -> list[str]:
    """The loopback addresses that a socket bound to this one holds."""
    if bound == "::" and socket.has_dualstack_ipv6():
        return ["127.0.0.1", "::1"]
    return [host for host in [EVERY_INTERFACE.get(bound, bound)] if is_loopback(host)]


def _bind(address: Address) -> socket.socket:
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        family, _, _, _, where = min(found, key=lambda entry: entry[0])  # IPv4 if there are both.
    except (socket.gaierror, UnicodeError):
        raise ConfigError(f"can't listen on {address}: no such host") from None
    both = address.host == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(where, family=family, backlog=1024, dualstack_ipv6=both)
    except OSError as error:
        raise ConfigError(f"can't listen on {address}: {cause_of(error)}") from None
