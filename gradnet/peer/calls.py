"""A caller's requests, each as a wait on the node's state machine. Both kinds of peer use these."""

import asyncio
import contextlib
from collections.abc import Iterator
from logging import WARNING

from gradnet.errors import GradnetError, StateError, StepTimeoutError
from gradnet.peer.announcement import announce
from gradnet.peer.arguments import Contribution, Joining
from gradnet.peer.caller_state import CallerState
from gradnet.peer.lease import Lease, Shuffle
from gradnet.peer.node import Node
from gradnet.peer.result import Result, make_result, resynced_result
from gradnet.protocol.fields import DataSet, Position
from gradnet.protocol.history import Delivery
from gradnet.protocol.messages import INLINE_BYTES
from gradnet.protocol.ranges import Ranges
from gradnet.protocol.wire import check_contribution
from gradnet.tensors.framing import EXACT
from gradnet.tensors.layout import NOTHING, Layout
from gradnet.tensors.packing import Packed
from gradnet.tensors.tree import Tree
from gradnet.transport.loop import in_thread

_QUICK_COPY_BYTES = 16 * 2**20
_ENDLESS = contextlib.nullcontext()


class Calls:
    """Use it from the node's event loop alone.

    The caller's state is touched only during `aggregate`. Only then has the caller applied exactly
    the results that it was handed.
    """

    @classmethod
    async def join(cls, joining: Joining) -> "Calls":
        calls = cls(await Node.join(joining.config, joining.hello), joining.state)
        if not joining.quiet:
            calls.announce_run()
        return calls

    def __init__(self, node: Node, state: CallerState | None) -> None:
        self.node = node
        self.member = node.member
        self._state = state
        self._shuffle = Shuffle()
        self._structure: tuple[Layout, Tree] | None = None
        self._resynced: Position | None = None  # Loaded, and the caller not yet told.
        self._absences = 0
        self._reminded = False
        self._busy = False
        self._announced = ""  # The id of a run.

    def announce_run(self) -> None:
        """Once for each run: a founder moves to another when a later checkpoint arrives."""
        welcome = self.member.welcome
        if self._announced != welcome.run_id:
            self._announced = welcome.run_id
            announce(self.member.name, welcome)

    async def aggregate(self, contribution: Contribution) -> Result:
        gradient = contribution.gradient
        with self._one_caller():
            self._must_be_present("aggregate")
            if gradient.layout != NOTHING:
                self._structure = (gradient.layout, contribution.skeleton)
            self.node.exchanger.copy_before_send |= contribution.timeout is not None
            deadline = None
            if contribution.timeout is not None:
                deadline = asyncio.get_running_loop().time() + contribution.timeout
            try:
                await self._hand_in(contribution)
                while not (result := await self._serve(gradient.layout)):
                    # Only waiting is cut short. Work on the state would start over with each call.
                    async with _ENDLESS if deadline is None else asyncio.timeout_at(deadline):
                        await self.node.change()
                self.announce_run()
                return result
            except TimeoutError:
                why = f" ({self.member.waiting})" if self.member.waiting else ""
                raise StepTimeoutError(
                    f"no result for step {self.member.position.step + 1} within "
                    f"{contribution.timeout:g} s{why}; the contribution may still commit, and that "
                    "result then comes next"
                ) from None
            finally:
                self.node.act()
                if self.node.gradient is gradient:  # It is still needed, but the caller moves on.
                    await self._detach(gradient)

    @property
    def caught_up(self) -> bool:
        return self.member.caught_up or self._resynced is not None

    async def next_missed(self) -> Result | None:
        """The next result, if it has committed already."""
        with self._one_caller():
            while not self.caught_up:
                if taken := self.member.take():
                    self.node.act()
                    return self._result(*taken)
                await self.node.change()
            return None

    async def ready(self, weight: float) -> bool:
        with self._one_caller():
            self._must_be_present("ready")
            self.member.accumulated(weight)
            self.node.act()
            while (verdict := self.member.should_hand_in) is None:
                await self.node.change()
            return verdict

    async def lease(self, data_set: DataSet, size: int) -> Lease:
        member = self.member
        with self._one_caller():
            member.leases.begin()
            while not member.error:
                if places := member.leases.take(data_set, size, may_ask=member.connected):
                    return self._shuffle.lease(data_set, places, member.position.epoch)
                await self.node.change()
            raise member.error

    def release(self, leases: Ranges, failed: bool) -> None:
        self.member.leases.release(leases, failed)
        self.node.act()

    def ask_to_be_awaited(self) -> None:
        self.member.ask_to_be_awaited()
        self.node.act()

    def count_absence(self, change: int) -> None:
        self._absences += change
        if self.member.away != bool(self._absences):
            self.member.set_away(bool(self._absences))
            self.node.act()

    async def profiles(self) -> dict[str, bytes]:
        """Wait until the run has its `start_peers`, and return what they brought."""
        while (profiles := self.member.profiles) is None:
            if self.member.error:
                raise self.member.error
            await self.node.change()
        return profiles

    async def _hand_in(self, contribution: Contribution) -> None:
        gradient, _, weight, scalars, leases, _, note = contribution
        member, layout = self.member, gradient.layout
        if member.leases.held and weight and not leases and not self._reminded:
            self._reminded = True
            self.node.log(
                WARNING,
                f"{member.name} holds leases and hands in none, so its samples don't count towards "
                "the epoch; pass leases= to aggregate",
            )
        if self._resynced is not None:
            member.leases.release(leases)
            return  # The gradient may be from before the state changed.
        sketch = (
            await in_thread(self._state.sketch) if self._state and member.wants_sketch else None
        )
        room = INLINE_BYTES if member.welcome.compression == EXACT else 0
        inline = layout.nbytes <= room
        carried = inline * layout.nbytes + len(note) + (len(sketch.values) if sketch else 0)
        check_contribution(layout, carried, len(leases), member.welcome.limits)
        if not inline and gradient.scattered:
            await in_thread(gradient.gather)
        data = gradient.read(layout, 0, layout.nbytes) if inline else None
        worked = self.node.since_commit
        if member.contribute(weight, layout, data, scalars, leases, sketch, note, worked):
            self.node.gradient = gradient

    async def _detach(self, gradient: Packed) -> None:
        try:
            if gradient.layout.nbytes <= _QUICK_COPY_BYTES:
                gradient.detach()
            else:
                await in_thread(gradient.detach)
        finally:  # A cancellation comes out of `in_thread` with the copy made.
            self.node.exchanger.release_caller_memory()

    async def _serve(self, layout: Layout) -> Result | None:
        """Do what needs the caller's state. Return the result that is next, if it is here."""
        sync = self.member.sync
        while self._state and (sync.requests or sync.payload is not None):
            await (self._donate(self._state) if sync.requests else self._load(self._state))
        if self._state and (drift := self.member.drift):
            self.member.drift = None
            known = drift.entry is not None and drift.entry < len(self._state.entries)
            where = f" at {self._state.entries[drift.entry or 0]!r}" if known else ""
            text = f"the state of {self.member.name} has drifted{where}; it takes the group's"
            self.node.log(WARNING, text)
        if (position := self._resynced) is not None:
            self._resynced = None
            return resynced_result(position, self._structure)
        if self.member.up:
            sync.ask()
        taken = self.member.take(layout)
        return self._result(*taken) if taken else None

    def _result(self, delivery: Delivery, included: bool) -> Result:
        decoded = self.node.exchanger.conclude(delivery, included)
        return make_result(delivery, included, self._structure, decoded)

    async def _donate(self, state: CallerState) -> None:
        self.node.act()
        try:
            packed, checksum = await in_thread(state.snapshot)
        except StateError as error:
            self.member.sync.decline(str(error))
            raise
        self.member.sync.donate(self.member.position, packed, len(packed), checksum)

    async def _load(self, state: CallerState) -> None:
        packed, loaded = self.member.sync.begin_loading(), False

        def load() -> None:
            nonlocal loaded
            state.load(packed)
            loaded = True

        try:
            await in_thread(load)
        finally:  # Also if the call is cancelled: the state has changed all the same.
            if loaded:
                self._resynced = self.member.loaded()
                self.node.exchanger.residual.clear()  # It stems from another model.
            else:
                self.node.fail(StateError(f"{self.member.name} couldn't load the group's state"))

    def _must_be_present(self, call: str) -> None:
        if self._absences:
            raise GradnetError(f"{call} can't be called inside away()")

    @contextlib.contextmanager
    def _one_caller(self) -> Iterator[None]:
        if self._busy:
            raise GradnetError("a peer serves one call at a time, and another is under way")
        self._busy = True
        try:
            yield
        finally:
            self._busy = False
