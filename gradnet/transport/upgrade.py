"""Dialling a stream on a bare connection.

Until the other end has shown its proof, it is sent the request for the upgrade and no more.
"""

import asyncio
import hmac
import ipaddress
import socket
import ssl
import time
from collections.abc import Callable
from typing import NamedTuple

import aiohappyeyeballs

from gradnet.errors import ProtocolError
from gradnet.settings.values import Address
from gradnet.transport import forks, routes
from gradnet.transport.loop import resolve
from gradnet.transport.tcp import TcpStream, head

_MAX_HEAD_BYTES = 8192
# Clouds serve a machine's credentials at a link-local address, or at one of these.
_METADATA = {ipaddress.ip_address(address) for address in ("fd00:ec2::254", "100.100.100.200")}


class DialAddress(NamedTuple):
    address: Address
    tls: ssl.SSLContext | None
    headers: dict[str, str]
    proof: str
    prefix: str = ""
    claimed: bool = True
    """The address is another node's word, and not the user's."""
    confirm: Callable[[], None] | None = None
    """Called once connected. It raises if nothing may be sent."""


async def dial_tcp(target: DialAddress) -> TcpStream:
    """Raises `OSError`, or `ProtocolError` if what answers is not the node that has the proof."""
    host, port = target.address
    try:
        found = await resolve(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise ConnectionError("no such host") from None
    if target.claimed and any(_is_off_limits(entry[4][0]) for entry in found):
        raise ProtocolError("a link-local, multicast or metadata address is never dialled")
    sock = await aiohappyeyeballs.start_connection(
        found, happy_eyeballs_delay=0.25, socket_factory=forks.private_socket
    )
    _, stream = await asyncio.get_running_loop().create_connection(
        TcpStream, sock=sock, ssl=target.tls, server_hostname=host if target.tls else None
    )
    try:
        if target.confirm:
            target.confirm()
        await _upgrade(stream, target)
    except BaseException:
        stream.abort()
        raise
    return stream


def _is_off_limits(text: str) -> bool:
    address = ipaddress.ip_address(text.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    special = address.is_link_local or address.is_multicast or address.is_unspecified
    return special or address in _METADATA


async def _upgrade(stream: TcpStream, target: DialAddress) -> None:
    headers = {"Host": str(target.address), **target.headers}
    began = time.perf_counter()  # On Windows, `monotonic` may tick only every 16 ms.
    await stream.write(head(f"GET {target.prefix}{routes.STREAM} HTTP/1.1", headers))
    status, *lines = (await _read_head(stream)).split("\r\n")
    stream.round_trip = time.perf_counter() - began
    # Its words are not repeated: the claimant must not learn through us what else listens there.
    code = status.partition(" ")[2][:3]
    if not (status.startswith("HTTP/1.") and code.isdigit()):
        raise ProtocolError("what answers at that address is no gradnet node")
    if code != "101":
        raise ProtocolError(f"it answers HTTP {code}")
    fields = {k.lower(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
    if not hmac.compare_digest(fields.get(routes.PROOF_HEADER.lower(), "?"), target.proof):
        raise ProtocolError("another program answers at that address")


async def _read_head(stream: TcpStream) -> str:
    """A node sends nothing after it until it is asked."""
    view, filled = memoryview(bytearray(_MAX_HEAD_BYTES)), 0
    while b"\r\n\r\n" not in bytes(view[:filled]):
        if filled == len(view) or not (count := await stream.read_into(view[filled:])):
            if not filled:
                raise ConnectionResetError("the connection closed")
            raise ProtocolError("what answers at that address is no gradnet node")
        filled += count
    return bytes(view[:filled]).decode("ascii", "backslashreplace")
