"""The checksum of a packed state. That of a result is in `framing.py`."""

from xxhash import xxh3_64_intdigest

from gradnet.tensors.layout import Bytes


def checksum_of(packed: Bytes) -> int:
    return xxh3_64_intdigest(packed.data)
