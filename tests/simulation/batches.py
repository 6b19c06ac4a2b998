"""What stands in for gradients: a contribution is a number, and a result lists those in it."""

from array import array
from dataclasses import dataclass
from typing import Any

from tests.protocol.scene import LARGE, layout_of

PAYLOAD_BYTES = 64
PIECES = 3
"""An upload comes in this many, so that it can be lost halfway."""

SMALL_LAYOUTS = (layout_of(w=(PAYLOAD_BYTES // 4,)), layout_of(v=(PAYLOAD_BYTES // 4,)))
LARGE_LAYOUTS = (LARGE, layout_of(v=LARGE.specs[0].shape))
"""Each pair clashes."""


@dataclass(frozen=True)
class Batch:
    """One call of `aggregate`."""

    number: int
    peer: Any
    step: int
    builds_on: str
    """The digest of the last result that the caller had."""
    weight: float
    finite: bool
    began_at: float


def payload_of(numbers):
    return array("I", numbers).tobytes().ljust(PAYLOAD_BYTES, b"\0")


def numbers_in(payload):
    return [number for number in array("I", payload or b"") if number]
