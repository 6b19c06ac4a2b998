"""Accepts a server's connections, and limits how many there are.

A connection is anonymous until a request on it has shown a token or a ticket. Anonymous connections
have a time limit, and a count of their own in which the newest displaces the oldest. So idle
connections can't keep members out.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
import sys
from collections.abc import Callable
from typing import Any

from gradnet.errors import ConfigError
from gradnet.settings.limits import ConnectionLimits
from gradnet.transport.loop import cancel
from gradnet.transport.sockets import close_on_fork, descriptor_limit

log = logging.getLogger("gradnet.transport")

MAX_ANONYMOUS = 1024
_TLS_HANDSHAKE = b"\x16"  # The first byte of TLS. No HTTP request begins with it.


class Acceptor:
    """Accepts on `listener`. `tls` gives the context, and `allow_clear_text` makes TLS optional."""

    def __init__(
        self,
        listener: socket.socket,
        handlers: Callable[[], asyncio.Protocol],
        tls: Callable[[], ssl.SSLContext] | None,
        limits: ConnectionLimits,
        allow_clear_text: bool = False,
    ) -> None:
        self._listener = listener
        self._handlers = handlers
        self._tls = tls
        self._allow_clear_text = allow_clear_text
        self._limits = limits
        # Each one's socket and time limit, by its handler, oldest first.
        self._anonymous: dict[object, tuple[socket.socket, asyncio.TimerHandle]] = {}
        self._authenticated: list[Any] = []  # Handlers. A stream may give its own a new transport.
        self._prune_at = 0
        # A training process must keep enough descriptors for its own files.
        self._max_anonymous = min(MAX_ANONYMOUS, descriptor_limit() // 4)
        self._loop = asyncio.get_running_loop()
        self._handshakes: set[asyncio.Task[None]] = set()
        self._open = True
        self._accepting = asyncio.create_task(self._accept())

    def admit(self, handler: object) -> bool:
        """Count `handler`'s connection as authenticated, unless `max_connections` is reached."""
        if handler not in self._anonymous:
            return True
        if len(self._authenticated) >= self._prune_at:
            self._authenticated = [each for each in self._authenticated if each.transport]
            self._prune_at = min(2 * len(self._authenticated) + 16, self._limits.max_connections)
        if len(self._authenticated) >= self._limits.max_connections:
            return False
        _, expiry = self._anonymous.pop(handler)
        expiry.cancel()
        self._authenticated.append(handler)
        return True

    async def close(self) -> None:
        # If `sock_accept` is cancelled in the loop iteration in which it accepts a connection, that
        # connection is left hanging. So stop accepting, and let the loop run once before that.
        self._open = False
        with contextlib.suppress(NotImplementedError):  # On Windows.
            self._loop.remove_reader(self._listener)
        await asyncio.sleep(0)
        await cancel(self._accepting)
        self._drop_oldest(0)
        # The handshakes now fail. If they were cancelled, uvloop would not tell their handlers.
        await asyncio.gather(*self._handshakes)

    async def _accept(self) -> None:
        self._listener.setblocking(False)
        while self._open:
            try:
                sock, _ = await self._loop.sock_accept(self._listener)
            except ConnectionError:
                continue
            except OSError as error:  # Most likely the process has run out of descriptors.
                if not self._drop_oldest(len(self._anonymous) // 2):
                    log.warning("can't accept connections: %s; see ulimit -n", error.strerror)
                    await asyncio.sleep(1)
                await asyncio.sleep(0.01)
                continue
            self._drop_oldest(self._max_anonymous - 1)
            handler = self._handlers()
            expiry = self._loop.call_later(self._limits.handshake_timeout, self._drop, handler)
            self._anonymous[handler] = close_on_fork(sock), expiry
            task = asyncio.create_task(self._handshake(sock, handler))
            self._handshakes.add(task)
            task.add_done_callback(self._handshakes.discard)
            await asyncio.sleep(0)

    async def _handshake(self, sock: socket.socket, handler: asyncio.Protocol) -> None:
        try:
            encrypted = not self._allow_clear_text or (
                self._tls and await self._first_byte(sock) == _TLS_HANDSHAKE
            )
            context = self._tls() if self._tls and encrypted else None
        except (OSError, ConfigError) as error:
            level = logging.WARNING if isinstance(error, ConfigError) else logging.DEBUG
            log.log(level, "a connection failed before its handshake: %s", error)
            sock.close()
            return
        limit = self._limits.handshake_timeout + 1 if context else None
        try:
            await self._loop.connect_accepted_socket(
                lambda: handler, sock, ssl=context, ssl_handshake_timeout=limit
            )
        except OSError as error:
            log.debug("a connection failed in its handshake: %s", error)

    async def _first_byte(self, sock: socket.socket) -> bytes:
        """Peek at the first byte, waiting for it. Gives no byte if the connection has ended."""
        sock.setblocking(False)
        while True:
            with contextlib.suppress(BlockingIOError):
                return sock.recv(1, socket.MSG_PEEK)
            if sys.platform == "win32":  # Its loop can't wait for bytes without reading them.
                await asyncio.sleep(0.02)
                continue
            readable = asyncio.Event()
            self._loop.add_reader(sock.fileno(), readable.set)
            try:
                await readable.wait()
            finally:
                self._loop.remove_reader(sock.fileno())

    def _drop_oldest(self, kept: int) -> bool:
        """Drop all but the `kept` newest anonymous connections. True if any were dropped."""
        crowded = len(self._anonymous) > kept
        while len(self._anonymous) > kept:
            self._drop(next(iter(self._anonymous)))
        return crowded

    def _drop(self, handler: object) -> None:
        sock, expiry = self._anonymous.pop(handler)
        expiry.cancel()
        with contextlib.suppress(OSError):  # The event loop sees the end, and closes the socket.
            sock.shutdown(socket.SHUT_RDWR)
