"""What tells the coordinator that two nodes share a link. Addresses can't: think of a tunnel."""

import hashlib
import os
import socket
import uuid
from pathlib import Path


def machine_id() -> str:
    """The same for processes with one network stack, and it gives nothing about that away."""
    try:
        facts = (
            Path("/proc/sys/kernel/random/boot_id").read_text("ascii"),
            os.readlink("/proc/self/ns/net"),
        )
    except OSError:
        facts = socket.gethostname(), str(uuid.getnode())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
