"""The peer for asyncio programs."""

from collections.abc import AsyncIterator, Generator, Mapping
from typing import Any, Self, SupportsFloat

from gradnet.config import PeerConfig
from gradnet.peer.arguments import FromStep, check_from_step, check_handover, peer_config
from gradnet.peer.node import Node
from gradnet.peer.result import Result
from gradnet.tensors.tree import Tree


class PeerBase:
    """What both kinds of peer tell about themselves."""

    _node: Node

    @property
    def name(self) -> str:
        return self._node.member.name

    @property
    def run_id(self) -> str:
        return self._node.run_id

    @property
    def step(self) -> int:
        """The last step whose result this peer was handed; 0 before the first."""
        return self._node.member.handed

    @property
    def listen_url(self) -> str | None:
        """Where the node serves `/stats` and `/healthz`, if `listen` was given."""
        return self._node.listen_url


class AsyncPeer(PeerBase):
    """A member of a run. Get one from `connect_async`.

    Its heartbeat runs on the caller's event loop, so do long computations in a thread.
    """

    def __init__(self, node: Node) -> None:
        self._node = node

    async def aggregate(
        self,
        gradients: Tree,
        *,
        weight: SupportsFloat = 1.0,
        timeout: float | None = None,
        scalars: Mapping[str, SupportsFloat] | None = None,
    ) -> Result:
        """As `Peer.aggregate`. Cancelling it is like a timeout: no result is lost."""
        return await self._node.aggregate(check_handover(gradients, weight, scalars, timeout))

    def missed(self) -> "_Missed":
        """As `Peer.missed`. Use it with `async for`, or `await` it for a list."""
        return _Missed(self._node)

    async def close(self) -> None:
        """Leave in good order: the others go on at once. Closing again does nothing."""
        await self._node.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class _Missed:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def __aiter__(self) -> AsyncIterator[Result]:
        while result := await self._node.next_missed():
            yield result

    def __await__(self) -> Generator[Any, None, list[Result]]:
        async def collect() -> list[Result]:
            return [result async for result in self]

        return collect().__await__()


class _Connecting:
    def __init__(self, config: PeerConfig, from_step: FromStep) -> None:
        self._config = config
        self._from_step = from_step

    async def __aenter__(self) -> AsyncPeer:
        self._peer = AsyncPeer(await Node.join(self._config, self._from_step))
        return self._peer

    async def __aexit__(self, *exception: object) -> None:
        await self._peer.close()

    def __await__(self) -> Generator[Any, None, AsyncPeer]:
        return self.__aenter__().__await__()


def connect_async(
    url: str | None = None,
    *,
    name: str | None = None,
    token: str | None = None,
    from_step: FromStep = None,
    listen: str | None = None,
    insecure: bool = False,
    connect_timeout: float | str | None = None,
) -> _Connecting:
    """As `connect`. Use it with `async with`, or `await` it and close the peer yourself."""
    config = peer_config(
        url,
        name=name,
        token=token,
        listen=listen,
        insecure=insecure,
        connect_timeout=connect_timeout,
    )
    return _Connecting(config, check_from_step(from_step))
