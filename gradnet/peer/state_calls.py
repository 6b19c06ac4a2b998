"""The part of a caller's calls that needs its `state=`: giving that, and loading the group's."""

from functools import partial
from logging import WARNING

from gradnet.errors import StateError
from gradnet.peer.caller_state import CallerState
from gradnet.peer.node import Node
from gradnet.protocol.fields import Position
from gradnet.protocol.messages import Resync, SnapshotRequest
from gradnet.tensors.inventory import OutdatedInventoryError
from gradnet.tensors.layout import Bytes
from gradnet.transport.loop import in_thread


class StateCalls:
    """Only the node's event loop may use it, and only while the caller leaves its state alone."""

    def __init__(self, node: Node, caller_state: CallerState | None) -> None:
        self.caller_state = caller_state
        self.resynced: Position | None = None
        """Where a state that was loaded stands, until the caller has been told."""
        self._node, self._state = node, node.state
        self._logged_drift: Resync | None = None

    async def tend(self) -> None:
        """Do what is due: donate the caller's state, ask for the group's, or load that."""
        transfer = self._state.state_transfer
        if not (caller_state := self.caller_state):
            return
        while transfer.donations or transfer.payload is not None:
            await (self._donate if transfer.donations else self._load)(caller_state)
        if (drift := self._state.drift) and drift is not self._logged_drift:
            self._logged_drift = drift
            known = drift.entry is not None and drift.entry < len(caller_state.entries)
            where = f" at {caller_state.entries[drift.entry or 0]!r}" if known else ""
            text = f"the state of {self._state.name} has drifted{where}; it takes the group's"
            self._node.log(WARNING, text)
        if transfer.must_ask and self.resynced is None:
            transfer.ask(await in_thread(caller_state.inventory))
            await self.tend()  # A leaving peer may have handed its state over meanwhile.

    async def take_handover(self) -> bool:
        """Load the state that a leaving peer is handing over. Returns whether there was one."""
        state = self._state
        while self.caller_state and state.handover.receiving and state.state_transfer.needed:
            if state.error:
                raise state.error
            if state.state_transfer.payload is None:
                await self._node.next_event()
                continue
            try:
                await self._load(self.caller_state)
            finally:
                self._node.act()
            if self.resynced is not None:
                return True
        return False

    def give(self, requests: list[SnapshotRequest], snapshot: tuple[Bytes, int]) -> None:
        """Answer `requests` with what `CallerState.snapshot` gave for them."""
        packed, checksum = snapshot
        self._state.state_transfer.donate(
            requests, self._state.position, packed, len(packed), checksum
        )

    async def void(self) -> None:
        if not self.caller_state:
            raise StateError(f"{self._state.name} joined without state=, so it can't load one")
        self.resynced = None
        self._state.void_state()
        self._node.act()

    async def _donate(self, caller_state: CallerState) -> None:
        self._node.act()
        requests = list(self._state.state_transfer.donations)
        try:
            self.give(requests, await in_thread(partial(caller_state.snapshot, requests)))
        except StateError as error:
            self._state.state_transfer.decline(str(error))
            raise

    async def _load(self, caller_state: CallerState) -> None:
        packed, loaded, outdated = self._state.state_transfer.begin_loading(), False, False

        def load() -> None:
            nonlocal loaded, outdated
            try:
                caller_state.load(packed)
                loaded = True
            except OutdatedInventoryError:
                outdated = True

        try:
            await in_thread(load)
        finally:  # Also if the call is cancelled: the state has changed all the same.
            if loaded:
                self.resynced = self._state.loaded()
                self._node.exchanger.residual.clear()  # It stems from another model.
            elif outdated:  # The caller has changed its state since it asked. Ask for all of it.
                self._state.state_transfer.start_over()
                self._state.state_transfer.ask()
            else:
                self._node.fail(StateError(f"{self._state.name} couldn't load the group's state"))
