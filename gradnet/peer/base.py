"""What both kinds of peer tell about themselves."""

from typing import Any

from gradnet.peer.calls import Calls
from gradnet.peer.position import stored
from gradnet.protocol.fields import Position


class PeerBase:
    _calls: Calls

    @property
    def name(self) -> str:
        return self._calls.member.name

    @property
    def run_id(self) -> str:
        return self._calls.member.welcome.run_id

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
        return stored(self.run_id, self._position, self._calls.member.welcome.lineage)

    @property
    def listen_url(self) -> str | None:
        """Where the node listens, if `listen` was given."""
        return self._calls.node.listen_url

    @property
    def _position(self) -> Position:
        return self._calls.member.position
