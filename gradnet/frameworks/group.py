"""A framework's script as a member of a run: joining, talking to the others, and leaving."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from gradnet.errors import ConfigError, StateError
from gradnet.frameworks.feed import Wrapper
from gradnet.peer.inner import InnerPeer
from gradnet.protocol.fields import MAX_PARCEL_BYTES
from gradnet.settings import reader
from gradnet.tensors.state import flatten_state, pack_state, unpack_state
from gradnet.torch import DiLoCo, DistributedOptimizer
from gradnet.torch.arguments import check_keywords

_FRAMEWORKS_OWN = ("max_grad_norm", "accumulation_steps")


def group_named(url: str | None, options: Mapping[str, Any]) -> "Group | None":
    """`None` if no coordinator is named. The keywords are checked all the same."""
    for key in _FRAMEWORKS_OWN:
        if key in options:
            raise ConfigError(f"leave out {key}=, and use the framework's own setting for it")
    options = {key: value for key, value in options.items() if value is not None}
    check_keywords(DiLoCo, options.keys() - {"edit_local_grads"})  # It can suggest `local_steps`.
    check_keywords(DiLoCo if "local_steps" in options else DistributedOptimizer, options)
    if not (url or reader.from_variables(["coordinator"])):
        return None
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise ConfigError(
            "this process is one rank of several, and a peer is one process. Start the script with "
            "`gradnet launch`, and not with torchrun or accelerate launch"
        )
    return Group(url, options)


class Group:
    def __init__(self, url: str | None, options: dict[str, Any]) -> None:
        self._url, self._options = url, options
        self._wrapper: Wrapper | None = None

    def join(self, optimizers: list[Optimizer], models: list[nn.Module]) -> Wrapper:
        self.leave()
        kind = DiLoCo if "local_steps" in self._options else DistributedOptimizer
        self._wrapper = kind(optimizers, models, self._url, **self._options)
        return self._wrapper

    def leave(self) -> None:
        if self._wrapper:
            self._wrapper.close()

    @property
    def wrapper(self) -> Wrapper:
        assert self._wrapper, "it has not joined"
        return self._wrapper

    @property
    def peer(self) -> InnerPeer:
        return self.wrapper._session.peer

    @property
    def has_joined(self) -> bool:
        """It stays true when the peer has left."""
        return bool(self._wrapper and self._wrapper._session.membership.joined)

    @property
    def is_member(self) -> bool:
        return self.has_joined and not self.wrapper._lifetime.ended

    @property
    def is_leader(self) -> bool:
        """A script that has yet to join is on its own."""
        return not self.has_joined or self.wrapper.is_leader

    @property
    def diloco(self) -> DiLoCo | None:
        return self._wrapper if isinstance(self._wrapper, DiLoCo) else None

    @property
    def between_exchanges(self) -> bool:
        """Whether all of this peer's batches are handed in. Only then do the peers' loops meet."""
        return self.is_member and not self.wrapper._session.batches

    def gather(self, topic: str, value: object) -> dict[str, Any]:
        """The values of the peers that come to this `topic` now, by name, with this peer's own."""
        return self.hear(topic, value) | {self.wrapper.name if self.has_joined else "": value}

    def hear(self, topic: str, value: object) -> dict[str, Any]:
        """As `gather`, but the same on all who take part. So it may lack this peer's own value."""
        return {
            name: v for name, (about, v) in self.hear_all(topic, value).items() if about == topic
        }

    def hear_all(self, topic: str, value: object) -> dict[str, tuple[str, Any]]:
        """Each peer's topic and value. A value that is too large, or no plain data, is `None`."""
        if not self.between_exchanges or self.wrapper._session.awaits_result:
            return {}
        parcel = packed((topic, value))
        if not parcel or len(parcel) > MAX_PARCEL_BYTES:
            parcel = packed((topic, None))
        parcels = self.peer.gather(parcel).items()
        return {name: unpack_state(np.frombuffer(each, np.uint8).copy()) for name, each in parcels}

    @contextlib.contextmanager
    def shared_weights(self, to_save: bool = False) -> Iterator[None]:
        """Inside, the model is the group's. Only under DiLoCo is that news."""
        if not (self.is_member and (diloco := self.diloco)):
            yield
            return
        if to_save:  # A checkpoint with these weights can't hold a result that is half taken.
            diloco._rounds.finish()
        with diloco.shared_weights():
            yield


def packed(value: object) -> bytes:
    """Empty if `value` is no plain data."""
    try:
        return pack_state(flatten_state(value)).tobytes()
    except StateError:
        return b""
