"""Decides whether a request may reach its route. Every request to every kind of node comes here."""

import contextlib
import hashlib
import hmac
import ipaddress
from collections.abc import Callable
from urllib.parse import urlsplit

from aiohttp import web

from gradnet.errors import ConfigError
from gradnet.settings.security import AccessConfig
from gradnet.settings.values import is_loopback
from gradnet.transport.responses import http_error

Check = Callable[[web.Request], object]
"""Raises an HTTP error unless the request may pass."""


class Guard:
    """`host` is the one on which the node listens, and `public` whether other machines reach it.

    Where the user gave no token, `made` is that of the invitation, and `local` the one with which
    the same user's programs join over loopback.
    """

    def __init__(
        self, config: AccessConfig, host: str, public: bool, made: str | None, local: str | None
    ) -> None:
        self._config = config
        self._host = host.lower()
        self._token, self._local = config.token or made, local
        self._open_to_members = not needs_token(config)
        self._open_to_monitors = self._open_to_members or not (config.token or public)
        if config.monitor_token and self._open_to_monitors:
            raise ConfigError("monitor_token needs token: without that, monitoring is open")

    def tokens_for(self, request: web.Request) -> list[str]:
        """Those that are good for some route, for this caller."""
        local = self._local if is_loopback(request.remote or "") else None
        return [token for token in (self._token, local, self._config.monitor_token) if token]

    def member(self, request: web.Request) -> None:
        """For the peers' protocol."""
        if self.is_monitor(request):
            raise http_error(web.HTTPForbidden, "the monitor token is good only for monitoring")
        self.monitor(request)
        if not self._open_to_members:
            self._require_token(request)

    def monitor(self, request: web.Request) -> None:
        """For routes that change nothing."""
        if not self._open_to_monitors:
            self._require_token(request)
            return
        self._keep_out_web_pages(request)
        if "X-Forwarded-For" in request.headers and not self._open_to_members:
            reason = (
                "a proxy has made this node public, and it was given no token; set GRADNET_TOKEN "
                "there, or accept the risk with --insecure"
            )
            raise http_error(web.HTTPForbidden, reason)

    def _require_token(self, request: web.Request) -> None:
        if not sum(_shows(request, token) for token in self.tokens_for(request)):
            error = http_error(web.HTTPUnauthorized, "the token is missing or wrong")
            error.headers["WWW-Authenticate"] = "Bearer"
            raise error

    def is_monitor(self, request: web.Request) -> bool:
        return bool(self._config.monitor_token) and _shows(request, self._config.monitor_token)

    def _keep_out_web_pages(self, request: web.Request) -> None:
        """Any page that the user opens can send requests to a port on their machine.

        The browser then names the page in `Origin`. If the page has pointed its own name at this
        machine, that name is in `Host`.
        """
        host, origin = request.headers.get("Host", "").lower(), request.headers.get("Origin")
        if not (self._config.insecure or self._config.tls_client_ca or self._is_ours(host)):
            reason = f"without a token, this node doesn't answer to the name {host[:80]!r}"
            raise http_error(web.HTTPForbidden, reason)
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            reason = "without a token, this node doesn't answer pages from another origin"
            raise http_error(web.HTTPForbidden, reason)

    def _is_ours(self, host: str) -> bool:
        with contextlib.suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("", self._host) or is_loopback(name) or bool(ipaddress.ip_address(name))
        return False


def needs_token(config: AccessConfig) -> bool:
    """Whether joining does. Only `insecure` and client certificates can stand in for a token."""
    return bool(config.token or not (config.insecure or config.tls_client_ca))


def _shows(request: web.Request, token: str | None) -> bool:
    """Hashes are compared, so that the time tells not even the token's length."""
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    ours, theirs = (
        hashlib.sha256(text.encode(errors="replace")).digest()
        for text in (token or "", given.strip())
    )
    return hmac.compare_digest(ours, theirs) and scheme.lower() == "bearer" and bool(token)
