"""The peer for ordinary programs: a thin facade over a node that has its own thread."""

import atexit
from collections.abc import Coroutine, Iterator, Mapping
from typing import Any, Self, SupportsFloat, TypeVar

from gradnet.config import PeerConfig
from gradnet.errors import DisconnectedError
from gradnet.peer.arguments import FromStep, check_from_step, check_handover, peer_config
from gradnet.peer.awaited import PeerBase
from gradnet.peer.node import Node
from gradnet.peer.result import Result
from gradnet.peer.thread import LoopThread
from gradnet.tensors.tree import Tree

_Outcome = TypeVar("_Outcome", Result, Result | None)


class Peer(PeerBase):
    """A member of a run. Get one from `connect`. Its heartbeat outlasts any computation."""

    def __init__(self, config: PeerConfig, from_step: FromStep) -> None:
        self._thread = LoopThread()
        self._closed = False
        self._salvaged: Result | None = None  # Its call was interrupted just as it arrived.
        try:
            self._node = self._thread.call(Node.join(config, from_step))
        except BaseException:
            self._thread.stop()
            raise
        # This also keeps a forked child from ever finalizing the loop, which it shares with us.
        atexit.register(self.close)

    def aggregate(
        self,
        gradients: Tree,
        *,
        weight: SupportsFloat = 1.0,
        timeout: float | None = None,
        scalars: Mapping[str, SupportsFloat] | None = None,
    ) -> Result:
        """Hand in `gradients`, and return the next result that this peer has not seen.

        Apply it unless it is `skipped`, even if it doesn't include this peer, and then do the same
        with those of `missed()`.

        Args:
            gradients: An array, or nested dicts, lists and tuples of arrays, with `None` for a
                gradient that this peer lacks. They are read during the call, and never changed.
            weight: The number of samples or tokens behind them.
            timeout: Seconds after which to raise `StepTimeoutError`. After that, or Ctrl-C, the
                contribution may still commit. The next call returns that step's result, and its
                own gradients go unused.
            scalars: Numbers such as the loss, whose weighted means come back in the result.
        """
        return self._next(self._node.aggregate(check_handover(gradients, weight, scalars, timeout)))

    def missed(self) -> Iterator[Result]:
        """The results committed since the last one handed out, oldest first; usually none."""
        while self._salvaged or not self._node.member.caught_up:
            if result := self._next(self._node.next_missed()):
                yield result

    def close(self) -> None:
        """Leave in good order: the others go on at once. Closing again does nothing."""
        if self._closed or self._thread.forked:
            return
        self._closed = True
        atexit.unregister(self.close)
        try:
            self._thread.call(self._node.close())
        finally:
            self._thread.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next(self, work: Coroutine[Any, Any, _Outcome]) -> _Outcome:
        if not self._salvaged and not self._closed:
            return self._thread.call(work, self._salvage)
        work.close()
        result, self._salvaged = self._salvaged, None
        if not result:
            raise DisconnectedError(f"{self.name} is closed")
        return result

    def _salvage(self, result: Result | None) -> None:
        self._salvaged = result


def connect(
    url: str | None = None,
    *,
    name: str | None = None,
    token: str | None = None,
    from_step: FromStep = None,
    listen: str | None = None,
    insecure: bool = False,
    connect_timeout: float | str | None = None,
) -> Peer:
    """Join a run, and return once this peer is a member. Use it with `with`, or close it.

    Args:
        url: The coordinator. Defaults to `GRADNET_COORDINATOR`, then `http://127.0.0.1:7700`.
        name: Unique in the run. Defaults to `GRADNET_NAME`, then to a made-up one.
        token: Defaults to `GRADNET_TOKEN`.
        from_step: The first step whose result this peer needs, or `"latest"` for whichever
            commits next. By default a joiner is replayed from step 1.
        listen: `"HOST:PORT"` on which to serve this node's `/stats` and `/healthz`.
        insecure: Allow `listen` beyond loopback without a token.
        connect_timeout: How long to wait for a coordinator that is starting; 10 s by default.
    """
    config = peer_config(
        url,
        name=name,
        token=token,
        listen=listen,
        insecure=insecure,
        connect_timeout=connect_timeout,
    )
    return Peer(config, check_from_step(from_step))
