"""What stands in for tensors: a contribution is a number, and a result lists those in it."""

import struct
import zlib
from array import array
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradnet.protocol.fields import Position, Sketch
from tests.protocol.scene import LARGE, layout_of

PAYLOAD_BYTES = 64
PIECES = 3
"""An upload comes in this many, so that it can be lost halfway."""

SMALL_LAYOUTS = (layout_of(w=(PAYLOAD_BYTES // 4,)), layout_of(v=(PAYLOAD_BYTES // 4,)))
LARGE_LAYOUTS = (LARGE, layout_of(v=LARGE.specs[0].shape))
"""Each pair clashes."""


class Model(NamedTuple):
    """A caller's state."""

    number: int
    """Chained from an initial value and every result applied since."""
    drift: int = 0
    rounding: float = 0.0
    """Far within `drift_tolerance`."""

    def after(self, payload):
        return Model(zlib.crc32(payload, self.number), self.drift, self.rounding)

    def sketch(self):
        values = struct.pack("<4d", 1.0, self.drift, self.rounding, 0.0)
        return Sketch(zlib.crc32(values, self.number), self.number, values)


class Checkpoint(NamedTuple):
    model: Model
    position: Position
    lineage: tuple


@dataclass(frozen=True, eq=False)
class Batch:
    """One call of `aggregate`."""

    number: int
    peer: Any
    builds_on: Position
    model: Model | None
    weight: float
    leases: tuple
    finite: bool
    began_at: float

    @property
    def step(self):
        return self.builds_on.step + 1


def places_in(ranges):
    return [place for start, stop in ranges for place in range(start, stop)]


def payload_of(numbers):
    return array("I", numbers).tobytes().ljust(PAYLOAD_BYTES, b"\0")


def numbers_in(payload):
    return [number for number in array("I", payload or b"") if number]


def checksum_of(payload, blocks):
    """Like the real one, it adds up over the shares in the same way however they are cut."""
    return zlib.crc32(payload) * len(blocks)


def assemble(parts):
    """The checksum and payload of a result, from its shares'. It is junk if they differ."""
    checksum = sum(checksum_of(payload, share.blocks) for share, payload in parts.items())
    return checksum, b"".join(dict.fromkeys(parts.values()))
