"""Keeps a coordinator's invitation, so that a restart and `gradnet invite` give the same one.

The token and the certificate are in `state_dir`, or else in the user's folder under the port's
number. So an invitation opens one coordinator, and none of the same user's others.
"""

import contextlib
import ipaddress
import logging
import socket
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from gradnet.errors import ConfigError
from gradnet.settings.security import Invitation
from gradnet.settings.values import EVERY_INTERFACE, Address
from gradnet.transport.user_folder import home, read_record, write_record

log = logging.getLogger("gradnet.coordinator")

_FILE = "invitation.json"
_SIOCGIFADDR = 0x8915
# These are reserved for documentation, so only a default route leads to them.
_FAR_AWAY = {socket.AF_INET: "203.0.113.1", socket.AF_INET6: "2001:db8::1"}


def folder_of(port: int) -> Path:
    return home() / f"coordinator-{port}"


def remember(invitation: Invitation | None, port: int, state_dir: Path | None) -> None:
    """Note the invitation of the coordinator that now has this port, or that it has none."""
    folders = [state_dir] if state_dir else []
    with contextlib.suppress(ConfigError):  # With `state_dir`, the user needs no folder.
        folders += [folder_of(port)] if port else []
    for folder in folders:
        if invitation:
            write_record(folder / _FILE, "invitation", invitation.text())
        else:
            (folder / _FILE).unlink(missing_ok=True)


def recall(port: int | None, state_dir: Path | None) -> str:
    """The saved invitation. Without a port or a folder, the one that was saved last."""
    if state_dir or port is not None:
        paths = [(state_dir or folder_of(port or 0)) / _FILE]
    else:
        paths = list(home().glob(f"coordinator-*/{_FILE}"))
    if not (found := [path for path in paths if path.exists()]):
        where = f"{state_dir or home()}{f' for port {port}' if port else ''}"
        raise ConfigError(
            f"no invitation is kept in {where}. "
            "A coordinator makes one when it is given --listen 0.0.0.0:7700 or --advertise, and no "
            "token. If you gave it a token, peers join with its URL and that token"
        )
    return read_record(max(found, key=lambda path: path.stat().st_mtime_ns), "invitation")


def address_to_dial(listening: Address, advertise: Address | None) -> Address:
    if advertise:
        return Address(advertise.host, advertise.port or listening.port)
    if listening.host not in EVERY_INTERFACE:
        return listening
    for host in _own_addresses(ipv6=listening.host == "::"):
        address = ipaddress.ip_address(host)
        if not (address.is_loopback or address.is_link_local):
            if not address.is_global:
                log.info(
                    "the invitation names %s, which only this network can reach; for peers beyond "
                    "it, give --advertise",
                    host,
                )
            return listening._replace(host=host)
    log.warning("found no address at which others can reach this machine; give --advertise")
    return listening._replace(host="127.0.0.1")


def _own_addresses(ipv6: bool) -> Iterator[str]:
    """This machine's addresses, best first: by the default route, by interface, by host name."""
    families = [socket.AF_INET, socket.AF_INET6] if ipv6 else [socket.AF_INET]
    for family in families:
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
            sock.connect((_FAR_AWAY[family], 9))  # This looks up the route, and sends nothing.
            yield sock.getsockname()[0]
    if sys.platform == "linux":
        import fcntl

        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError), socket.socket() as sock:
                answer = fcntl.ioctl(sock, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                yield socket.inet_ntoa(answer[20:24])
    else:
        with contextlib.suppress(OSError):
            yield from socket.gethostbyname_ex(socket.gethostname())[2]
