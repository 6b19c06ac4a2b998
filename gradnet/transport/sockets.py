"""Sockets' options and limits. A system that lacks one does without."""

import asyncio
import contextlib
import socket
import struct
import sys
from typing import Any

_KEEPALIVE_SECONDS = 15  # So that a NAT doesn't forget a connection between two steps.
_NEAR_MICROSECONDS = 5000
_TCP_INFO_RTT = struct.Struct("68xI")
_KEEPIDLE = "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"
_LINGER = struct.Struct("HH" if sys.platform == "win32" else "ii")


def descriptor_limit() -> int:
    """How many sockets and files this process may have open: `ulimit -n`."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft < 0 else soft


def tune(sock: Any) -> None:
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


def abort(transport: asyncio.Transport) -> None:
    """Close it, and drop what the kernel has yet to send, too."""
    if not transport.is_closing():
        discard_on_close(transport.get_extra_info("socket"))
    transport.abort()


def discard_on_close(sock: Any) -> None:
    _set(sock, socket.SOL_SOCKET, "SO_LINGER", _LINGER.pack(1, 0))


def _set(sock: Any, level: int, option: str, value: int | bytes) -> None:
    with contextlib.suppress(OSError, AttributeError):
        sock.setsockopt(level, getattr(socket, option), value)
