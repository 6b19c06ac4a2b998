"""The times and rates that follow from the settings."""

from gradnet.settings.models import BackwardPassConfig

MIN_RATE = 8 * 1024
"""A peer that moves this many bytes a second is slow but not stalled, and never times out."""


def heartbeat_interval(config: BackwardPassConfig) -> float:
    return min(config.heartbeat_timeout, config.timeout) / 5


def stall_timeout(config: BackwardPassConfig) -> float:
    """How long a stream between nodes may stall. A frozen node is dropped before that."""
    return min(config.timeout, 2 * config.heartbeat_timeout)
