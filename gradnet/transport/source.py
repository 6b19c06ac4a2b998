"""Moved to `stream.py`."""

from gradnet.transport.stream import Source

__all__ = ["Source"]
