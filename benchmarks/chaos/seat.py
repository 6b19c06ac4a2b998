"""What a node's process is told of its place in the cluster."""

import ctypes
from typing import Any, NamedTuple

PEERS = ("a", "b", "c", "d")


class Seat(NamedTuple):
    name: str
    url: str
    """Of its relay to the coordinator."""
    options: dict[str, Any]
    """`listen`, `advertise` and `bandwidth` if it reduces, and `tls_fingerprint`."""
    port: ctypes.c_int
    """In shared memory: where it listens."""

    def announce(self, url: str | None) -> None:
        if url:
            self.port.value = int(url.rpartition(":")[2])
