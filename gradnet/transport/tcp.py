"""Both sides of the HTTP upgrade with which a stream on raw TCP begins, on the node's one port.

Until the dialled node has shown its proof, it is sent nothing but the request for the upgrade.
The connection then becomes a `MemoryStream` if both ends are on one machine, and else an
`EncryptedStream` if they share a TLS session. Otherwise it stays a `TcpStream`, with any TLS.
"""

import asyncio
import hmac
import ipaddress
import re
import secrets
import socket
import ssl
import sys
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import aiohappyeyeballs

from gradnet.errors import ProtocolError
from gradnet.settings.values import Address
from gradnet.transport import memory_offer, routes, sockets
from gradnet.transport.loop import resolve
from gradnet.transport.stream import Stream
from gradnet.transport.tcp_stream import TcpStream
from gradnet.transport.tls import records_for, session_id

_SWITCHING = "HTTP/1.1 101 Switching Protocols"
_MAX_HEAD_BYTES = 8192
_KEY_BYTES = 32  # For each direction: first the dialled node's, then the dialler's.
# How much of a handshake's time may count as the two processes' own. All peers dial at once, so a
# handshake can take far longer than any shard will, and upload windows are sized by round trips.
_MAX_TURNAROUND_SECONDS = 0.007
# Clouds serve a machine's credentials at a link-local address, or at one of these.
_METADATA = {ipaddress.ip_address(address) for address in ("fd00:ec2::254", "100.100.100.200")}
_MAPPED, _NOT_MAPPED = b"y", b"n"  # The dialler's answer to rings that it was passed.


async def take_over(transport: asyncio.Transport, proof: str, request: Mapping[str, str]) -> Stream:
    """Take a connection from aiohttp, and answer its request for an upgrade. Raises `OSError`.

    `request` has the request's headers.
    """
    stream = TcpStream(transport.get_protocol())
    transport.pause_reading()
    transport.set_protocol(stream)
    stream.connection_made(transport)
    tls, headers = transport.get_extra_info("ssl_object"), {routes.PROOF_HEADER: proof}
    secret = request.get(memory_offer.HEADER)
    rings = memory_offer.pass_rings(transport.get_extra_info("socket"), secret)
    try:
        if rings:
            await stream.write(head(_SWITCHING, headers | {memory_offer.HEADER: "passed"}))
            if await stream.read_exactly(1) == _MAPPED:
                return stream.move_to_memory(rings, proof)
        elif (session := _session_to_leave(tls)) and session == request.get(routes.SESSION_HEADER):
            # The dialler may send records as soon as it has the answer. So TLS is left before that.
            stream, keys = await stream.leave_tls(), secrets.token_bytes(2 * _KEY_BYTES)
            answer = head(_SWITCHING, headers | {routes.KEYS_HEADER: keys.hex()})
            await stream.write(records_for(tls, answer))
            return _encrypted(stream, keys[:_KEY_BYTES], keys[_KEY_BYTES:])
        else:
            await stream.write(head(_SWITCHING, headers))
    except BaseException:
        stream.abort()
        raise
    finally:
        del rings  # An error's traceback may end up in a cycle, which would keep their memory.
    return stream


def _session_to_leave(tls: ssl.SSLObject | None) -> str | None:
    """Windows stays on TLS, as its event loop can't hand a socket over."""
    return None if sys.platform == "win32" else session_id(tls)


def _encrypted(carrier: Stream, sending_key: bytes, receiving_key: bytes) -> Stream:
    from gradnet.transport.encrypted import EncryptedStream  # A run on loopback never needs it.

    return EncryptedStream(carrier, sending_key, receiving_key)


def head(first: str, headers: dict[str, str]) -> bytes:
    """The HTTP head of an upgrade's request or response, whose first line is `first`."""
    headers = {"Connection": "Upgrade", "Upgrade": routes.UPGRADE, **headers}
    lines = (f"{name}: {value}" for name, value in headers.items())
    return "\r\n".join((first, *lines, "", "")).encode()


class DialAddress(NamedTuple):
    address: Address
    tls: ssl.SSLContext | None
    headers: dict[str, str]
    proof: str
    path_prefix: str = ""
    confirm: Callable[[], None] | None = None
    """Called once connected. It raises if nothing may be sent."""
    untrusted: bool = True
    """The address comes from another node, and not from the user."""


async def dial_tcp(target: DialAddress) -> Stream:
    """Open a stream. Raises `OSError`, or `ProtocolError` if what answers lacks the proof."""
    host, port = target.address
    try:
        found = await resolve(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise ConnectionError("no such host") from None
    if target.untrusted and any(_is_off_limits(entry[4][0]) for entry in found):
        raise ProtocolError("a link-local, multicast or metadata address is never dialled")
    sock = await aiohappyeyeballs.start_connection(
        found, happy_eyeballs_delay=0.25, socket_factory=sockets.new_socket
    )
    transport, stream = await asyncio.get_running_loop().create_connection(
        TcpStream, sock=sock, ssl=target.tls, server_hostname=host if target.tls else None
    )
    try:
        if target.confirm:
            target.confirm()
        connection = transport.get_extra_info("socket")
        with memory_offer.offer(connection) as offer:
            more = {memory_offer.HEADER: offer.secret} if offer else {}
            if session := _session_to_leave(transport.get_extra_info("ssl_object")):
                more[routes.SESSION_HEADER] = session
            answer = await _upgrade(stream, target._replace(headers=target.headers | more))
            if path := sockets.path_round_trip(connection):
                stream.round_trip = min(stream.round_trip, path + _MAX_TURNAROUND_SECONDS)
            if not (offer and memory_offer.HEADER.lower() in answer):
                keys = session and answer.get(routes.KEYS_HEADER.lower())
                return await _with_keys(stream, keys) if keys else stream
            rings = offer.take_rings()
        await stream.write(_MAPPED if rings else _NOT_MAPPED)
        return stream.move_to_memory(rings, target.proof) if rings else stream
    except BaseException:
        stream.abort()
        raise


async def _with_keys(stream: TcpStream, text: str) -> Stream:
    if not re.fullmatch(f"[0-9a-f]{{{4 * _KEY_BYTES}}}", text):
        raise ProtocolError("what answers at that address is no gradnet node")
    keys = bytes.fromhex(text)
    encrypted = _encrypted(await stream.leave_tls(), keys[_KEY_BYTES:], keys[:_KEY_BYTES])
    encrypted.round_trip = stream.round_trip
    return encrypted


def _is_off_limits(text: str) -> bool:
    address = ipaddress.ip_address(text.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    special = address.is_link_local or address.is_multicast or address.is_unspecified
    return special or address in _METADATA


async def _upgrade(stream: TcpStream, target: DialAddress) -> dict[str, str]:
    """Returns the headers of the answer, with their names in lower case."""
    headers = {"Host": str(target.address), **target.headers}
    began = time.perf_counter()  # On Windows, `monotonic` may tick only every 16 ms.
    await stream.write(head(f"GET {target.path_prefix}{routes.STREAM} HTTP/1.1", headers))
    status, *lines = (await _read_head(stream)).split("\r\n")
    stream.round_trip = time.perf_counter() - began
    # Errors don't quote the answer: the node that named the address must not learn what is there.
    code = status.partition(" ")[2][:3]
    if not (status.startswith("HTTP/1.") and code.isdigit()):
        raise ProtocolError("what answers at that address is no gradnet node")
    if code != "101":
        raise ProtocolError(f"it answers HTTP {code}")
    fields = {k.lower(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
    if not hmac.compare_digest(fields.get(routes.PROOF_HEADER.lower(), "?"), target.proof):
        raise ProtocolError("another program answers at that address")
    return fields


async def _read_head(stream: TcpStream) -> str:
    """This can't read too far: a node sends nothing after the head until it gets a request."""
    view, filled = memoryview(bytearray(_MAX_HEAD_BYTES)), 0
    while b"\r\n\r\n" not in bytes(view[:filled]):
        if filled == len(view) or not (count := await stream.read_into(view[filled:])):
            if not filled:
                raise ConnectionResetError("the connection closed")
            raise ProtocolError("what answers at that address is no gradnet node")
        filled += count
    return bytes(view[:filled]).decode("ascii", "backslashreplace")
