"""The times and rates that follow from the settings."""

from gradnet.settings.models import BackwardPassConfig

MIN_RATE = 8 * 1024
"""Bytes a second at which a peer that the step needs keeps its clock from running."""


def heartbeat_interval(config: BackwardPassConfig) -> float:
    return min(config.heartbeat_timeout, config.timeout) / 5


def stall_timeout(config: BackwardPassConfig) -> float:
    """How long a stream between nodes may stall. By then a frozen node has been found out."""
    return min(config.timeout, 2 * config.heartbeat_timeout)
