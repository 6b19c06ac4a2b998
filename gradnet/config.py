"""The settings of the coordinator and of a peer's connection.

A field's docstring is its help text on the command line.
"""

import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from gradnet.limits import ConnectionLimits, MessageLimits
from gradnet.security import AccessConfig, TrustConfig
from gradnet.settings import Settings
from gradnet.values import (
    DEFAULT_PORT,
    HOST_PATTERN,
    Address,
    AnyCase,
    Bandwidth,
    Compression,
    Count,
    Duration,
    Fraction,
    Listen,
    Name,
    NonNegative,
    OrNone,
    Pairs,
    Positive,
    Size,
    Url,
    is_loopback,
)

DEFAULT_ADDRESS = Address("127.0.0.1", DEFAULT_PORT)

Aggregation = Literal["fedavg", "mean", "sum", "weighted_mean", "median", "trimmed_mean"]
_VOTES = ("median", "trimmed_mean")
_TRIM_FRACTION = 0.25


class BackwardPassConfig(Settings):
    """How the coordinator runs steps."""

    max_peers: Count = 8
    """How many peers are expected. More are admitted, with one warning."""
    aggregation: Annotated[Aggregation, AnyCase] = "fedavg"
    """How contributions are combined: fedavg, mean, sum, weighted_mean, median or trimmed_mean."""
    peer_weights: Annotated[dict[Name, NonNegative], Pairs] = Field(default_factory=dict)
    """Fixed weights for weighted_mean, as a=2,b=1. A peer that isn't named weighs 1."""
    trim_fraction: Annotated[Fraction, Field(lt=0.5)] = _TRIM_FRACTION
    """The share of the peers that trimmed_mean drops at each end of a coordinate, rounded down."""
    max_peer_weight: Annotated[Positive | None, OrNone] = None
    """Bound on the weight of one contribution. A larger one counts as this much."""
    max_peer_norm: Annotated[Positive | None, OrNone] = None
    """Bound on the L2 norm of one contribution. A larger one is scaled down to it."""
    timeout: Duration = 60.0
    """How long one peer may keep a step waiting, as 60, 1.5s, 500ms or 2m."""
    gradient_clipping: Annotated[Positive | None, OrNone] = None
    """Bound on the L2 norm of the aggregate, over all tensors."""
    compression: Compression = "none"
    """How gradients and results travel: none (exact), bf16, fp16, int8 or topk:FRACTION."""
    min_peers: Count = 1
    """Fewest members with which a step closes. Below it the run pauses."""
    start_peers: Count = Field(default_factory=lambda values: values["min_peers"])
    """Members that the first step waits for; min_peers if not given."""
    heartbeat_timeout: Duration = 5.0
    """Silence after which a peer is taken for dead."""
    target_weight: Annotated[Positive | None, OrNone] = None
    """Samples for one step. Peers that ask ready() accumulate until the group has as many."""
    catch_up_timeout: Duration = 300.0
    """The longest that steps wait, in all, for one joiner that can't gain on them."""
    drift_steps: Annotated[Count | None, OrNone] = 100
    """Peers compare their state every so many steps; none turns that off."""
    drift_tolerance: NonNegative = 1e-4
    """By what share of its norm a tensor of the state may differ; 100 times as much in 16 bits."""

    @property
    def wary(self) -> bool:
        """Whether peers may be faulty: their gradients are measured, and they reduce nothing."""
        return self.aggregation in _VOTES or self.max_peer_norm is not None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.peer_weights and self.aggregation != "weighted_mean":
            raise ValueError(
                f"peer_weights needs aggregation weighted_mean, not {self.aggregation}"
            )
        if self.trim_fraction != _TRIM_FRACTION and self.aggregation != "trimmed_mean":
            raise ValueError(
                f"trim_fraction needs aggregation trimmed_mean, not {self.aggregation}"
            )
        if self.aggregation in _VOTES and self.compression.startswith("topk"):
            raise ValueError(
                f"aggregation {self.aggregation} can't be used with topk: peers send different "
                "coordinates, so nearly all would be voted down to 0. Use int8, bf16 or fp16"
            )
        return self


class LogConfig(Settings):
    """The log on stderr."""

    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"
    """The least that is logged: debug, info, warning or error."""
    log_format: Annotated[Literal["text", "json"], AnyCase] = "text"
    """How the log is written to stderr: text, or json for one object a line."""


class ServerConfig(AccessConfig, ConnectionLimits):
    """What every node that may listen shares."""

    bandwidth: Annotated[Bandwidth | None, OrNone] = None
    """This machine's link in its slower direction, as 100Mbit. Measured if not given."""


class CoordinatorConfig(LogConfig, ServerConfig, MessageLimits, BackwardPassConfig):
    """The daemon."""

    listen: Listen = DEFAULT_ADDRESS
    """HOST:PORT to serve on. Port 0 picks a free one."""
    state_dir: Path | None = None
    """Where to keep a journal, from which a restarted coordinator goes on."""
    retain_steps: Count = 1000
    """How many recent steps keep their record, and at most their result."""
    retain_bytes: Size = 64 * 2**20
    """Memory for results that peers may still need. The last two are kept in any case."""


class ClientConfig(TrustConfig):
    """Whoever dials a coordinator."""

    coordinator: Url = f"http://{DEFAULT_ADDRESS}"
    """The coordinator's URL."""

    @property
    def encrypted(self) -> bool:
        return self.coordinator.startswith("https://")

    @model_validator(mode="after")
    def _check_trust(self) -> Self:
        if (self.tls_ca or self.tls_fingerprint) and not self.encrypted:
            key = "tls_ca" if self.tls_ca else "tls_fingerprint"
            raise ValueError(f"{key} needs an https:// URL, not {self.coordinator}")
        return self


class NodeConfig(LogConfig, ServerConfig, ClientConfig):
    """What peers and dedicated reducers share."""

    name: Name | None = None
    """This node's name, unique in the run. Made up if not given."""
    listen: Listen | None = None
    """HOST:PORT on which to reduce a share of each step, and to serve /stats and /healthz."""
    advertise: Listen | None = None
    """HOST:PORT at which others reach that port, if not where the coordinator sees this node."""
    connect_timeout: Duration = 10.0
    """How long to wait for a coordinator that is still starting."""
    reconnect_timeout: Duration = 300.0
    """How long to keep dialling a coordinator that was lost."""

    @model_validator(mode="after")
    def _check_advertise(self) -> Self:
        if self.advertise and not self.listen:
            raise ValueError("advertise needs listen, which opens the port")
        if self.advertise and not re.fullmatch(HOST_PATTERN, self.advertise.host):
            raise ValueError(f"advertise has no valid host: {self.advertise.host!r}")
        return self


class PeerConfig(NodeConfig):
    """A peer's connection."""


class ReducerConfig(NodeConfig):
    """`gradnet reducer`."""

    listen: Listen = Field(default_factory=lambda values: _free_port(values["coordinator"]))
    """HOST:PORT on which peers reach it. By default a free port: on loopback if the coordinator
    is there, and else on all interfaces."""


def _free_port(coordinator: str) -> Address:
    local = is_loopback(urlsplit(coordinator).hostname or "")
    return Address("127.0.0.1" if local else "0.0.0.0", 0)
