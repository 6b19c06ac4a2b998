"""Addresses that must not be dialled. Here no packet can leave."""

import asyncio
import contextlib
import ipaddress
import socket

import pytest

import gradnet
from gradnet.transport import sockets
from tests.sharded.test_reachability import stranger

NAMES = {"near.test": "169.254.7.7"}


@pytest.fixture(autouse=True)
def barred(monkeypatch):
    """The hosts beyond loopback for which a socket was wanted. None is made, or connected."""
    hosts, make = [], sockets.new_socket
    connect, look_up = socket.socket.connect, socket.getaddrinfo

    def checked(address):
        if isinstance(address, tuple) and not ipaddress.ip_address(address[0]).is_loopback:
            hosts.append(address[0])
            raise ConnectionRefusedError("barred by the test")
        return address

    def without_dns(host, port, family=0, type=0, proto=0, flags=0):
        host = NAMES.get(host, host)
        return look_up(host, port, family, type, proto, flags | socket.AI_NUMERICHOST)

    monkeypatch.setattr(sockets, "new_socket", lambda entry: checked(entry[4]) and make(entry))
    monkeypatch.setattr(socket.socket, "connect", lambda sock, to: connect(sock, checked(to)))
    monkeypatch.setattr(socket, "getaddrinfo", without_dns)
    return hosts


@pytest.mark.parametrize(
    "host", ["169.254.7.7", "[fe80::7]", "[::ffff:169.254.7.7]", "near.test", "224.0.0.7"]
)
async def test_a_link_local_address_is_refused_without_a_connection(site, barred, host):
    site = await site()
    await site.join("ab", listen=None)
    await site.reducer("r", advertise=f"{host}:9")
    await site.step()
    assert "never dialled" in site.unreachable()["r"]["reason"]
    assert barred == []


async def test_a_redirect_is_not_followed(coordinator):
    async def redirect(reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(f"HTTP/1.1 307 Moved\r\nLocation: {url}/v1/control\r\n\r\n".encode())

    url = coordinator().url
    with contextlib.closing(await asyncio.start_server(redirect, "127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with pytest.raises(gradnet.UnreachableError, match="HTTP 307"):
            await gradnet.connect_async(address, insecure=True)


async def test_under_tls_an_advertised_address_is_sent_only_the_start_of_a_handshake(pinned):
    site = await pinned()
    async with stranger(b"HTTP/1.1 200 OK\r\n\r\n") as (address, heard):
        await site.join("ab", listen=None)
        await site.reducer("r", advertise=address)
        await site.step()
    assert "it answers without TLS" in site.unreachable()["r"]["reason"]
    assert heard.startswith(b"\x16\x03")
    assert b"Ticket" not in heard
