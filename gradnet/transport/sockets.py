"""What depends on the operating system: socket options, limits, forks and the machine's id."""

import asyncio
import contextlib
import hashlib
import os
import socket
import struct
import sys
import uuid
import weakref
from pathlib import Path
from typing import Any

from gradnet.settings.values import is_loopback

_KEEPALIVE_SECONDS = 15  # So that a NAT doesn't forget a connection between two steps.
_NEAR_MICROSECONDS = 5000
_TCP_INFO_RTT = struct.Struct("68xI")
_TCP_INFO_LEAST_RTT = struct.Struct("148xI")
_KEEPIDLE = "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"
_LINGER = struct.Struct("HH" if sys.platform == "win32" else "ii")

_closed_on_fork: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def descriptor_limit() -> int:
    """How many sockets and files this process may have open: `ulimit -n`."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft < 0 else soft


def tune(sock: Any) -> None:
    """Set the options of a stream's socket. Those that the system lacks are skipped."""
    _set(sock, socket.SOL_SOCKET, "SO_KEEPALIVE", 1)
    _set(sock, socket.IPPROTO_TCP, _KEEPIDLE, _KEEPALIVE_SECONDS)
    if sys.platform != "linux":
        return
    # On a short path, BBR's pacing costs a sixth of the speed and misjudges streams that come and
    # go. On a long one, whatever the machine's owner has chosen stays.
    with contextlib.suppress(OSError, AttributeError, struct.error):
        about = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_RTT.size)
        paced = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr")
        if paced and _TCP_INFO_RTT.unpack(about)[0] < _NEAR_MICROSECONDS:
            for name in (b"reno", b"cubic"):  # Only the first is open to every user.
                _set(sock, socket.IPPROTO_TCP, "TCP_CONGESTION", name)


def path_round_trip(sock: Any) -> float | None:
    """The least round trip that the kernel has seen, in seconds, however busy the processes were.

    There is none for loopback, where the other end may be a tunnel to somewhere far away.
    """
    with contextlib.suppress(OSError, AttributeError, struct.error):
        if sys.platform == "linux" and not is_loopback(sock.getpeername()[0]):
            about = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_LEAST_RTT.size)
            return float(_TCP_INFO_LEAST_RTT.unpack(about)[0] / 1e6)
    return None


def abort(transport: asyncio.Transport) -> None:
    """Close the transport, and also drop what the kernel has yet to send."""
    if not transport.is_closing():
        discard_on_close(transport.get_extra_info("socket"))
    transport.abort()


def discard_on_close(sock: Any) -> None:
    _set(sock, socket.SOL_SOCKET, "SO_LINGER", _LINGER.pack(1, 0))


def _set(sock: Any, level: int, option: str, value: int | bytes) -> None:
    with contextlib.suppress(OSError, AttributeError):
        sock.setsockopt(level, getattr(socket, option), value)


def machine_id() -> str:
    """An opaque id that is equal for processes on one network stack, which share their link.

    Addresses can't tell the coordinator that: nodes behind one tunnel have the same.
    """
    try:
        facts = (
            Path("/proc/sys/kernel/random/boot_id").read_text("ascii"),
            os.readlink("/proc/self/ns/net"),
        )
    except OSError:
        facts = socket.gethostname(), str(uuid.getnode())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def close_on_fork(sock: socket.socket) -> socket.socket:
    """Keep `sock` out of forked children, such as a data loader's workers.

    A child would keep a killed peer's connections open, and the other peers would wait for
    `heartbeat_timeout` instead of going on at once.
    """
    _closed_on_fork.add(sock)
    return sock


def duplicate(transport: asyncio.Transport) -> socket.socket | None:
    """A second handle on a transport's socket, which outlasts the event loop's own.

    There is none without a spare descriptor, or on Windows, whose loop always has a read under way.
    """
    with contextlib.suppress(OSError):
        sock = transport.get_extra_info("socket")
        if sock and sys.platform != "win32" and not transport.is_closing():
            return close_on_fork(sock.dup())
    return None


def new_socket(address: tuple[Any, ...]) -> socket.socket:
    """A socket for an entry of `getaddrinfo`."""
    return close_on_fork(socket.socket(*address[:3]))


def _close_in_child() -> None:
    # Replace rather than close: the child's copy of the event loop still knows these numbers.
    null = os.open(os.devnull, os.O_RDWR)
    for sock in list(_closed_on_fork):
        if sock.fileno() >= 0:
            os.dup2(null, sock.fileno(), inheritable=False)
    os.close(null)
    _closed_on_fork.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
