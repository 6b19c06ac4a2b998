"""Moved to `sockets.py`."""

from gradnet.transport.sockets import machine_id

__all__ = ["machine_id"]
