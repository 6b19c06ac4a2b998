"""The coordinator that launch starts when it is given none to join."""

from typing import NamedTuple, Protocol

from gradnet.coordinator.daemon import Coordinator
from gradnet.monitor.reports import PeerReport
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
    async def peers(self) -> list[PeerReport]: ...


class LocalCoordinator:
    """An `OwnCoordinator` in this process."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        server = coordinator.server
        pinned = server.tls and server.local_url.startswith("https://") and server.tls.lasting
        fingerprint = server.tls.fingerprint if server.tls and (pinned or server.tls_only) else None
        self.endpoint = Endpoint(server.url, server.local_url, fingerprint, server.invitation)

    @property
    def failed(self) -> bool:
        return self._coordinator.ended.is_set()

    def set_start_peers(self, start_peers: int, only_if_founding: bool) -> None:
        self._coordinator.set_start_peers(start_peers, only_if_founding)

    def expect_restart(self) -> None:
        """When this coordinator stops, have other hosts' peers wait for the next launch."""
        self._coordinator.expect_restart()

    async def is_step_waiting(self) -> bool:
        return bool(self._coordinator.stats().waiting)

    async def peers(self) -> list[PeerReport]:
        return self._coordinator.peers()
