"""The bounds on what others can make a node hold. docs/security.md lists them."""

from gradnet.settings import Settings
from gradnet.values import Count, Duration


class ConnectionLimits(Settings):
    """Of every node that listens."""

    max_connections: Count = 8192
    """Most connections that have shown a token or ticket. A peer holds up to five."""
    handshake_timeout: Duration = 10.0
    """How long a new connection has for TLS and a first request with a token or ticket."""


class MessageLimits(Settings):
    """Of what the coordinator accepts from peers."""
