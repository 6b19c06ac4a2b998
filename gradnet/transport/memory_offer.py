"""How the two ends of a new stream come to share memory, or else stay on TCP.

1. The dialler listens on a Unix socket, and sends a random secret with its request for the upgrade.
2. The other node checks that request as always. It connects to the socket, and passes two rings.
3. The dialler maps them, and answers on TCP with one byte whether it could.

The socket's name is a hash of the secret and of the TCP connection's two addresses. Behind a relay
or proxy the ends see different addresses, so they don't meet. Nor do they from different network
namespaces, as each has its own abstract names. Both ends also check that the other has their user.
"""

import contextlib
import hashlib
import hmac
import os
import secrets
import socket
import struct
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from gradnet.transport import ring, sockets
from gradnet.transport.ring import Ring

HEADER = "Gradnet-Memory"
"""Carries the secret in a request. In the answer, it says that the rings have been passed."""

_MAX_RINGS = 128  # In one process. Further streams stay on TCP, whose buffers are often empty.
_CREDENTIALS = struct.Struct("iII")  # Process, user, group.

_in_use: "weakref.WeakValueDictionary[int, Ring]" = weakref.WeakValueDictionary()


class Rings(NamedTuple):
    incoming: Ring
    outgoing: Ring


class Offer(NamedTuple):
    """The dialler's side."""

    secret: str
    listener: socket.socket

    def take_rings(self) -> Rings | None:
        """Call it once the other node has answered that it has passed them."""
        if sys.platform != "linux":
            return None
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            link = stack.enter_context(self.listener.accept()[0])
            _check_user(link)
            link.setblocking(False)
            secret, files, _, _ = socket.recv_fds(link, len(self.secret), 2)
            for file in files:
                stack.callback(os.close, file)
            if len(files) == 2 and hmac.compare_digest(secret, self.secret.encode()):
                for file in files:
                    ring.allocate(file)
                return _mapped(*files)
        return None


@contextlib.contextmanager
def offer(connection: Any) -> Iterator[Offer | None]:
    """For the dialler of the TCP socket `connection`. There is no offer where it can't succeed."""
    with contextlib.ExitStack() as stack:
        made = None
        with contextlib.suppress(OSError):
            if _may_share(connection):
                secret, listener = secrets.token_hex(16), stack.enter_context(_unix_socket())
                listener.bind(_name(secret, connection.getsockname(), connection.getpeername()))
                listener.listen(1)
                made = Offer(secret, listener)
        yield made


def pass_rings(connection: Any, secret: str | None) -> Rings | None:
    """For the node that has accepted `connection`, once it knows the dialler to be a member."""
    if sys.platform != "linux":
        return None
    with contextlib.suppress(OSError, UnicodeError), contextlib.ExitStack() as stack:
        if secret and _may_share(connection):
            link = stack.enter_context(_unix_socket())
            link.connect(_name(secret, connection.getpeername(), connection.getsockname()))
            _check_user(link)
            stack.callback(os.close, incoming := ring.new_file())
            stack.callback(os.close, outgoing := ring.new_file())
            rings = _mapped(incoming, outgoing)
            ring.seal(incoming, against_writers=False)
            ring.seal(outgoing, against_writers=True)
            socket.send_fds(link, [secret.encode()], [outgoing, incoming])
            return rings
    return None


def _may_share(connection: Any) -> bool:
    supported = sys.platform == "linux" and hasattr(os, "memfd_create")
    return bool(connection) and supported and len(_in_use) < _MAX_RINGS


def _mapped(incoming: int, outgoing: int) -> Rings:
    rings = Rings(Ring(incoming, writable=False), Ring(outgoing, writable=True))
    _in_use.update({id(each): each for each in rings})
    return rings


def _unix_socket() -> socket.socket:
    if sys.platform != "linux":
        raise NotImplementedError
    kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    return sockets.close_on_fork(socket.socket(socket.AF_UNIX, kind))


def _name(secret: str, dialler: tuple[Any, ...], dialled: tuple[Any, ...]) -> str:
    # A socket that serves both versions of IP shows an IPv4 address in the form of IPv6.
    ends = [(host.removeprefix("::ffff:"), port) for host, port, *_ in (dialler, dialled)]
    return f"\0gradnet-{hashlib.sha256(repr((secret, ends)).encode()).hexdigest()}"


def _check_user(link: socket.socket) -> None:
    if sys.platform != "linux":
        raise NotImplementedError
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
        raise PermissionError("the other process is another user's")
