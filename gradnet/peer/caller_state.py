"""The object given as `state=`. These calls read or change it, and may take long."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from gradnet.errors import StateError
from gradnet.protocol.fields import MAX_FIELD_BYTES, Sketch
from gradnet.protocol.messages import SnapshotRequest
from gradnet.tensors.inventory import copier, held_by_all, inventory_of
from gradnet.tensors.layout import Bytes
from gradnet.tensors.sketch import non_finite_in, sketch_of
from gradnet.tensors.state import (
    FlatState,
    Untyped,
    check_typed,
    checksum_of,
    flatten_state,
    pack_state,
    unpack_state,
)


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class CallerState:
    def __init__(self, state: Stateful) -> None:
        self.entries: list[str] = []
        """The names of the entries in the last sketch."""
        self._state = state

    def sketch(self) -> Sketch:
        # gradnet's own states have entries that may differ between peers, and leave those out.
        compared = self._read(getattr(self._state, "_compared_state", self._state.state_dict))
        exact, rigid, values, self.entries = sketch_of(compared)
        return Sketch(exact, rigid, values, non_finite_in(compared))

    def inventory(self) -> bytes:
        """Lists the arrays that a donor needn't send. A joiner may have no state to read yet."""
        try:
            return inventory_of(self._read(self._state.state_dict), MAX_FIELD_BYTES)
        except StateError:
            return b""

    def snapshot(self, requests: Sequence[SnapshotRequest] = ()) -> tuple[Bytes, int]:
        """A copy of the state as bytes, without what all the joiners hold; and their checksum."""
        flat = self._read(self._state.state_dict)
        packed = pack_state(flat, held_by_all(flat, [each.inventory for each in requests]))
        return packed, checksum_of(packed)

    def load(self, packed: Bytes) -> None:
        untyped: Untyped = {}
        example = self._example()
        state = unpack_state(packed, example, untyped, copier(lambda: flatten_state(example)))
        try:
            self._state.load_state_dict(state)
        except Exception as error:
            cause = "; ".join([str(error), *list(untyped.values())[:1]])
            raise StateError(f"load_state_dict() refuses the group's state: {cause}") from error
        if untyped:
            check_typed(self._example(), untyped)

    def _example(self) -> Any:
        """The present state, whose types guide unpacking. A joiner may be unable to give one."""
        with contextlib.suppress(Exception):
            return self._state.state_dict()

    def _read(self, state_dict: Callable[[], Any]) -> FlatState:
        try:
            state = state_dict()
        except Exception as error:
            raise StateError(f"state_dict() failed: {error!r}") from error
        return flatten_state(state)
