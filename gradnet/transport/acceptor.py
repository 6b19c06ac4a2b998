"""Accepts a server's connections, and bounds how many there are and how long a stranger may stay.

A connection is a stranger's until a request on it has shown a token or a ticket. Strangers have
their own room, in which the newest displaces the oldest. So idle ones keep nobody out.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
import sys
from collections.abc import Callable
from typing import NamedTuple

from gradnet.errors import ConfigError
from gradnet.settings.limits import ConnectionLimits
from gradnet.transport import forks
from gradnet.transport.loop import cancel
from gradnet.transport.sockets import descriptor_limit

log = logging.getLogger("gradnet.transport")

MAX_STRANGERS = 1024
_TLS_HANDSHAKE = b"\x16"  # The first byte of TLS. No HTTP request begins with it.


class _Stranger(NamedTuple):
    sock: socket.socket
    expiry: asyncio.TimerHandle


class Acceptor:
    """`tls` gives the context for a caller. With `clear_too`, a caller may also do without TLS."""

    def __init__(
        self,
        listener: socket.socket,
        handlers: Callable[[], asyncio.Protocol],
        tls: Callable[[], ssl.SSLContext] | None,
        limits: ConnectionLimits,
        clear_too: bool = False,
    ) -> None:
        self._listener = listener
        self._handlers = handlers
        self._tls = tls
        self._clear_too = clear_too
        self._limits = limits
        self._strangers: dict[object, _Stranger] = {}  # By their handler, oldest first.
        self._known: list[socket.socket] = []
        self._prune_at = 0
        # Strangers must leave a training process the descriptors for its own files.
        self._room = min(MAX_STRANGERS, descriptor_limit() // 4)
        self._loop = asyncio.get_running_loop()
        self._greetings: set[asyncio.Task[None]] = set()
        self._open = True
        self._accepting = asyncio.create_task(self._accept())

    def vouch(self, handler: object) -> bool:
        """A request of `handler` has credentials. False means that `max_connections` is reached."""
        if handler not in self._strangers:
            return True
        if len(self._known) >= self._prune_at:
            self._known = [sock for sock in self._known if sock.fileno() >= 0]
            self._prune_at = min(2 * len(self._known) + 16, self._limits.max_connections)
        if len(self._known) >= self._limits.max_connections:
            return False
        sock, expiry = self._strangers.pop(handler)
        expiry.cancel()
        self._known.append(sock)
        return True

    async def close(self) -> None:
        # Cancelled, `sock_accept` leaves hanging a connection that it takes in the same turn of the
        # loop. So have it take no more, and give it a turn to hand over what it has.
        self._open = False
        with contextlib.suppress(NotImplementedError):  # On Windows.
            self._loop.remove_reader(self._listener)
        await asyncio.sleep(0)
        await cancel(self._accepting)
        self._make_room(0)
        # That ends them. Cancelled, uvloop would close the transport and not tell the handler.
        await asyncio.gather(*self._greetings)

    async def _accept(self) -> None:
        self._listener.setblocking(False)
        while self._open:
            try:
                sock, _ = await self._loop.sock_accept(self._listener)
            except ConnectionError:
                continue
            except OSError as error:  # Most likely the process has run out of descriptors.
                if not self._make_room(len(self._strangers) // 2):
                    log.warning("can't accept connections: %s; see ulimit -n", error.strerror)
                    await asyncio.sleep(1)
                await asyncio.sleep(0.01)
                continue
            self._make_room(self._room - 1)
            handler = self._handlers()
            expiry = self._loop.call_later(self._limits.handshake_timeout, self._turn_out, handler)
            self._strangers[handler] = _Stranger(forks.private(sock), expiry)
            task = asyncio.create_task(self._greet(sock, handler))
            self._greetings.add(task)
            task.add_done_callback(self._greetings.discard)
            await asyncio.sleep(0)

    async def _greet(self, sock: socket.socket, handler: asyncio.Protocol) -> None:
        try:
            encrypted = not self._clear_too or (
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
        """Wait for it, and leave it unread. It is empty once the connection has ended."""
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

    def _make_room(self, kept: int) -> bool:
        """Turn out all but the newest strangers. Returns whether there were any to turn out."""
        crowded = len(self._strangers) > kept
        while len(self._strangers) > kept:
            self._turn_out(next(iter(self._strangers)))
        return crowded

    def _turn_out(self, handler: object) -> None:
        sock, expiry = self._strangers.pop(handler)
        expiry.cancel()
        with contextlib.suppress(OSError):  # The event loop sees the end, and closes the socket.
            sock.shutdown(socket.SHUT_RDWR)
