"""Dialling a coordinator."""

import asyncio
import json
import os
import random
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp

from gradnet.config import ClientConfig
from gradnet.errors import AuthenticationError, GradnetError, UnreachableError
from gradnet.transport import forks
from gradnet.transport.routes import READ_BUFFER_BYTES

T = TypeVar("T")

NETWORK_ERRORS = (aiohttp.ClientError, OSError, asyncio.IncompleteReadError)


def open_session() -> aiohttp.ClientSession:
    """A session without time limits: a transfer may take as long as it makes progress."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=private_socket),
        skip_auto_headers=("Accept", "Accept-Encoding"),
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=READ_BUFFER_BYTES,
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def bearer(config: ClientConfig) -> dict[str, str]:
    """The headers for the coordinator. No other node ever gets the token."""
    return {"Authorization": f"Bearer {config.token}"} if config.token else {}


def cause_of(error: BaseException) -> str:
    """A network error in a few words."""
    if isinstance(error, aiohttp.ClientResponseError):
        return f"HTTP {error.status} {error.message}"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "no such host"
    if isinstance(error, aiohttp.ClientSSLError):
        return f"TLS failed: {error.os_error}"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    if isinstance(error, TimeoutError):
        return "no answer"
    return " ".join(str(error).split()) or type(error).__name__


def _failure(config: ClientConfig, error: BaseException) -> GradnetError:
    """What to raise when a first request to the coordinator has failed."""
    url = config.coordinator
    if not isinstance(error, aiohttp.ClientResponseError):
        return UnreachableError(f"no coordinator at {url}: {cause_of(error)}")
    if error.status != HTTPStatus.UNAUTHORIZED:
        return UnreachableError(f"no coordinator at {url}: the answer was HTTP {error.status}")
    what = "refused the token" if config.token else "needs a token; set GRADNET_TOKEN"
    return AuthenticationError(f"the coordinator at {url} {what}")


async def expect_success(response: aiohttp.ClientResponse) -> None:
    """Raise `ClientResponseError` for an error status, with the reason that the node gave."""
    if response.status >= HTTPStatus.MULTIPLE_CHOICES:
        try:
            reason = str(json.loads(await response.content.read(4096))["error"])
        except (ValueError, KeyError, TypeError):
            reason = response.reason or ""
        raise aiohttp.ClientResponseError(
            response.request_info, (), status=response.status, message=reason
        )


async def keep_trying(
    request: Callable[[], Awaitable[T]],
    config: ClientConfig,
    seconds: float,
    retry: bool = True,
    grace: float | None = None,
) -> T:
    """Make a first request, repeating it for `seconds` while the coordinator may be starting.

    With `grace`, a coordinator has answered at this URL before, so any error status may pass. The
    next one waits for its members for so many seconds, and the pauses stay well below that.
    """
    last: BaseException = TimeoutError()
    pause = 0.02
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
                passing = grace or status >= HTTPStatus.INTERNAL_SERVER_ERROR
                if not retry or not passing or status == HTTPStatus.UNAUTHORIZED:
                    break
                await asyncio.sleep(random.uniform(pause / 2, pause))
                pause = min(pause * 1.5, 0.5, grace / 5 if grace else 0.5)
    except TimeoutError:
        pass
    raise _failure(config, last) from None


async def get_json(
    config: ClientConfig, path: str, seconds: float = 10, retry: bool = False
) -> Any:
    """Ask one of the monitoring routes."""

    async def request() -> Any:
        url = config.coordinator + path
        async with open_session() as session, session.get(url, headers=bearer(config)) as reply:
            await expect_success(reply)
            try:
                return json.loads(await reply.read())
            except ValueError:
                raise _failure(config, ValueError("the answer was not JSON")) from None

    return await keep_trying(request, config, seconds, retry)


def private_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    return forks.private(socket.socket(*address[:3]))
