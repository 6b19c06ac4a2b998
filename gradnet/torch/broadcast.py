"""One peer's bytes for all peers, when they are too many for a commit's note.

Only tensors are streamed, and the group takes their weighted mean. So one peer sends its bytes as
whole numbers, with a 1 beside them, and the others send nothing. Dividing the mean of the numbers
by the mean of that 1 gives the bytes back. A checksum in the note proves that they are those of
the peer whose note the commit carries.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradnet.errors import ConfigError
from gradnet.tensors.layout import Array, Bytes
from gradnet.tensors.state import checksum_of

_UNIT = 2**16  # In bytes.
_ONE = "(broadcast) 1"
_PARTS = {f"(broadcast) {2**power} units": 2**power for power in range(16)}
"""A run's tensors have fixed names and shapes. Every size below 4 GiB is a sum of some of these."""

TENSOR_NAMES = (_ONE, *_PARTS)


def header_of(data: Bytes, sent: bool) -> dict[str, Any]:
    """What the note says of `data`. `sent` tells whether this peer also hands in the tensors."""
    return {"size": len(data), "checksum": checksum_of(data), "sent": sent}


def tensors_of(data: Bytes) -> dict[str, Array]:
    """Four bytes to each float64, which leaves room for the rounding in a weighted mean."""
    words = np.pad(data, (0, -len(data) % _UNIT)).view("<u4").astype(np.float64)
    tensors: dict[str, Array] = {_ONE: np.ones(1)}
    for name in _parts_for(len(data)):
        tensors[name], words = np.split(words, [_PARTS[name] * _UNIT // 4])
    return tensors


def data_in(means: Mapping[str, Array | None], header: Mapping[str, Any]) -> Bytes | None:
    """The bytes that `header` describes, or `None` if their peer was not the only one to send."""
    if not header["sent"]:
        return None
    parts = [part for name in _parts_for(header["size"]) if (part := means[name]) is not None]
    if (share := means[_ONE]) is None or not share[0]:
        raise ConfigError(
            "the coordinator's settings against faulty peers put buffers to a vote, and a large "
            "buffer that one peer has changed can't win it. Register that buffer with "
            "persistent=False, so that it stays each peer's own"
        )
    words = np.rint(np.concatenate(parts) / share[0]).clip(0, 2**32 - 1).astype("<u4")
    data = words.view(np.uint8)[: header["size"]]
    return data if checksum_of(data) == header["checksum"] else None


def _parts_for(size: int) -> list[str]:
    units = -(-size // _UNIT)
    return [name for name, part in _PARTS.items() if units & part]
