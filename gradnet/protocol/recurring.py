"""Fields that grow with the group or the model, and that mostly repeat an earlier value.

For each such field, the receiving end of a connection holds a few values in numbered slots. On the
wire the field is one of these:

    the value                       it replaces what slot 0 holds
    {"slot": n, "value": the value} it replaces what slot n holds
    n                               the value that slot n holds

A value gets a slot above 0 only once it has come back, as a layout does in a loop whose phases
alternate. So values that never repeat don't pile up in the receiver's memory.
"""

import itertools
from collections import deque
from typing import Any, NamedTuple

import msgpack
from xxhash import xxh3_128_intdigest

from gradnet.protocol import messages as m
from gradnet.tensors.layout import NOTHING, Layout
from gradnet.tensors.rules import Rule

SLOTS = 4


class _Packed(NamedTuple):
    value: object
    data: bytes
    digest: int


class RecurringField:
    """One such field. Kinds of message that share it share its slots."""

    def __init__(self, name: str, stand_in: object) -> None:
        self.name = name
        self.stand_in = stand_in
        """A valid value that is cheap to check."""
        self._last = _Packed(object(), b"", 0)

    def pack(self, value: object) -> _Packed:
        """An object that goes to many connections in a row is packed only for the first."""
        last = self._last  # Read once, as the peers of one process have a thread each.
        if value is not last.value and not (isinstance(value, Layout) and value == last.value):
            plain = value.specs if isinstance(value, Layout) else value
            data = msgpack.packb(plain, unicode_errors="replace")
            self._last = last = _Packed(value, data, xxh3_128_intdigest(data))
        return last


LAYOUT = RecurringField("layout", NOTHING)
_ORDER = RecurringField("order", ())
RECURRING: dict[type, tuple[RecurringField, ...]] = {
    m.Contribute: (LAYOUT,),
    m.Intent: (LAYOUT, _ORDER),
    m.Plan: (LAYOUT, _ORDER, RecurringField("shares", ())),
    m.Assign: (
        LAYOUT,
        _ORDER,
        RecurringField("contributors", (0,)),
        RecurringField("rule", Rule((), 1.0)),
    ),
    m.Commit: (
        LAYOUT,
        RecurringField("contributors", ()),
        RecurringField("bystanders", ()),
        RecurringField("instances", ()),
        RecurringField("data_position", None),
    ),
}


class SentValues:
    """The sender's record of one field's slots. It holds digests, and so keeps no value alive."""

    def __init__(self) -> None:
        self._slots: list[int | None] = [None] * SLOTS
        self._replaced: deque[int | None] = deque(maxlen=SLOTS)
        self._turns = itertools.cycle(range(1, SLOTS))

    def encode(self, packed: _Packed) -> bytes:
        """The msgpack that stands for the value in the next message."""
        if packed.digest in self._slots:
            return bytes([self._slots.index(packed.digest)])  # A small number is its own msgpack.
        slot = next(self._turns) if packed.digest in self._replaced else 0
        self._replaced.append(self._slots[slot])
        self._slots[slot] = packed.digest
        if not slot:
            return packed.data
        return msgpack.packb({"slot": slot, "value": None})[:-1] + packed.data


def slot_and_value(raw: Any) -> tuple[int, Any]:
    """The slot for a value that came in full, and the value, which has yet to be checked."""
    match raw:
        case {"slot": int(slot), "value": value} if 0 < slot < SLOTS:
            return slot, value
    return 0, raw
