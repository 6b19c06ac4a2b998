"""Moved to `tcp.py`."""

from gradnet.transport.tcp import DialAddress, _upgrade, dial_tcp

__all__ = ["DialAddress", "_upgrade", "dial_tcp"]
