"""The coordinator that launch starts when it is given none to join."""

from typing import NamedTuple, Protocol

from gradnet.coordinator.daemon import Coordinator
from gradnet.monitor.reports import PeerReport
from gradnet.settings.models import CoordinatorConfig
from gradnet.settings.security import Invitation


class Endpoint(NamedTuple):
    url: str
    workers_url: str
    fingerprint: str | None
    """None if a restart may change it. Workers then recognise the coordinator by its token."""
    invitation: Invitation | None = None


class OwnCoordinator(Protocol):
    """What the supervisor needs of launch's coordinator, in this process or on Ray."""

    endpoint: Endpoint

    @property
    def failed(self) -> bool:
        """Whether it has ended for good. Leaving its `async with` block raises the reason."""

    def set_start_peers(self, start_peers: int, only_if_founding: bool) -> None: ...
    async def is_step_waiting(self) -> bool: ...
    async def fetch_peers(self) -> list[PeerReport]: ...


class LocalCoordinator(Coordinator):
    """An `OwnCoordinator` in this process."""

    def __init__(self, config: CoordinatorConfig) -> None:
        super().__init__(config)
        server = self.server
        pinned = server.tls and server.local_url.startswith("https://") and server.tls.lasting
        fingerprint = server.tls.fingerprint if server.tls and (pinned or server.tls_only) else None
        self.endpoint = Endpoint(server.url, server.local_url, fingerprint, server.invitation)

    @property
    def failed(self) -> bool:
        return self.ended.is_set()

    async def is_step_waiting(self) -> bool:
        return bool(self.stats().waiting)

    async def fetch_peers(self) -> list[PeerReport]:
        return self.peers()
