"""Moved to `processes.py`."""

from tests.support.processes import program

__all__ = ["program"]
