"""The settings of the commands that combine several parts."""

from typing import Annotated

from pydantic import Field

from gradnet.cli.launch.cluster.config import ClusterConfig
from gradnet.settings.base import Settings
from gradnet.settings.models import (
    ClientConfig,
    CoordinatorConfig,
    InviteConfig,
    PeerConfig,
    ReducerConfig,
)
from gradnet.settings.security import TrustConfig
from gradnet.settings.values import Address, Count, Duration, Listen, Name, OrNone, Url
from gradnet.train.config import JobConfig


class WorkerConfig(JobConfig, PeerConfig):
    """`gradnet peer`."""


class LaunchConfig(ClusterConfig, JobConfig, CoordinatorConfig, TrustConfig):
    """`gradnet launch`."""

    workers: Count
    """How many workers to start."""
    coordinator: Url | None = None
    """The invitation or URL of a coordinator to join. Without one, launch runs its own."""
    job: Name | None = None
    """The name of the job that the workers belong to."""
    connect_timeout: Annotated[Duration | None, OrNone] = None
    """How long to wait for a coordinator that has not started yet. Default: until it has."""
    reconnect_timeout: Duration = PeerConfig().reconnect_timeout
    """How long to keep dialling a coordinator that was lost."""
    max_restarts: int = Field(default=3, ge=0)
    """How often each worker is started again after a crash."""
    listen: Listen = Address("127.0.0.1", 0)
    """Where the embedded coordinator serves; port 0 picks one. Set it to let other peers join."""

    @property
    def cut_off(self) -> bool:
        """Whether the run can have no peers but the workers."""
        return not self.coordinator and not (self.advertise or "listen" in self.model_fields_set)

    @property
    def client(self) -> ClientConfig:
        assert self.coordinator
        own = {key: getattr(self, key) for key in ClientConfig.model_fields.keys() - {"token_file"}}
        return ClientConfig(**own)


BY_COMMAND: dict[str, type[Settings]] = {
    "coordinator": CoordinatorConfig,
    "peer": WorkerConfig,
    "launch": LaunchConfig,
    "reducer": ReducerConfig,
    "stats": ClientConfig,
    "invite": InviteConfig,
}
