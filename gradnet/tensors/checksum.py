"""Moved to `state.py`."""

from gradnet.tensors.state import checksum_of

__all__ = ["checksum_of"]
