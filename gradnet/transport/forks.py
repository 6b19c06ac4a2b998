"""Keeps gradnet's sockets out of forked children, such as a data loader's workers.

A child that held them would keep a killed peer's connections open, and the others would wait out
`heartbeat_timeout` instead of going on at once.
"""

import os
import socket
import weakref
from typing import Any

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def private(sock: socket.socket) -> socket.socket:
    """Mark `sock` as one that a forked child must not hold."""
    _sockets.add(sock)
    return sock


def private_socket(address: tuple[Any, ...]) -> socket.socket:
    """A new one, for an entry of `getaddrinfo`."""
    return private(socket.socket(*address[:3]))


def _let_go() -> None:
    # Replace rather than close: the child's copy of the event loop still knows these numbers.
    null = os.open(os.devnull, os.O_RDWR)
    for sock in list(_sockets):
        if sock.fileno() >= 0:
            os.dup2(null, sock.fileno(), inheritable=False)
    os.close(null)
    _sockets.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
