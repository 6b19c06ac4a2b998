"""The properties that `Peer` and `AsyncPeer` share. Any thread may read them."""

from typing import Any

from gradnet.peer.calls import Calls
from gradnet.peer.node import PeerView
from gradnet.peer.position import stored
from gradnet.protocol.fields import Position


class PeerBase:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._name, self._listen_url = calls.node.state.name, calls.node.listen_url

    @property
    def name(self) -> str:
        return self._name

    @property
    def run_id(self) -> str:
        return self._view.welcome.run_id

    @property
    def step(self) -> int:
        """The last step whose result this peer was handed; 0 before the first."""
        return self._position.step

    @property
    def epoch(self) -> int:
        """With leases: how many epochs were complete after `step`."""
        return self._position.epoch

    @property
    def position(self) -> dict[str, Any]:
        """Run id, step, digest and place in the data, as plain data.

        Store it with a checkpoint that has every result applied, and resume by `position=`.
        """
        welcome = self._view.welcome
        return stored(welcome.run_id, self._position, welcome.lineage)

    @property
    def is_leader(self) -> bool:
        """True on one live peer, which can then log and save for the group.

        If the leader leaves, dies or hangs, another takes over with the next step. `close` doesn't
        change it.
        """
        return self._view.is_leader

    @property
    def listen_url(self) -> str | None:
        """Where the node listens, or `None` if it only dials out."""
        return self._listen_url

    @property
    def _view(self) -> PeerView:
        return self._calls.node.view

    @property
    def _position(self) -> Position:
        return self._view.position
