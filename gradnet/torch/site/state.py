"""A site's replica as other peers see it: with whole tensors, like that of one process."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from gradnet.errors import StateError
from gradnet.torch.replica import Replica
from gradnet.torch.site.trees import Path, collected, sharded_in, spread
from gradnet.torch.slots import parameter_at


class SiteState:
    """Rank 0's peer uses it inside its calls, while the other ranks wait for their answer."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._site = replica, replica.site
        self._site.channel.orders.update(
            state_dict=partial(self._whole, replica.state_dict),
            _compared_state=partial(self._whole, replica._compared_state),
            load_state_dict=partial(self._load, None),
        )

    def state_dict(self) -> Any:
        return self._read("state_dict")

    def _compared_state(self) -> Any:
        return self._read("_compared_state")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._replica._check(state)
        with self._site.channel.order("load_state_dict"):
            self._load(state)

    def _read(self, method: str) -> Any:
        read, channel = getattr(self._replica, method), self._site.channel
        if not self._site.sharded or self._site.size == 1:
            return self._whole(read)
        if not channel.deciding:
            raise StateError("the other ranks hold parts of it; call close() on every rank")
        with channel.order(method):
            return self._whole(read)

    def _whole(self, read: Callable[[], Any]) -> Any:
        return collected(self._site, read())

    def _load(self, state: Mapping[str, Any] | None) -> None:
        self._replica.load_state_dict(spread_like(self._replica, state, self._replica.state_dict()))


def spread_like(replica: Replica, state: Any, own: Any) -> Any:
    """Rank 0's whole `state` for every rank, sharded as its `own` is or would come to be."""
    sharded = sharded_in(own)

    def like(path: Path) -> Tensor | None:
        if path in sharded:
            return sharded[path]
        if len(path) < 2:
            return None
        if path[0] in ("parameters", "anchors", "momenta"):
            return replica.parameters.get(path[1])
        return parameter_at(replica.optimizer, path[1:]) if path[0] == "optimizer" else None

    return spread(replica.site, state, like if replica.site.sharded else lambda _: None, own)
