"""A checksum of a result's bytes that is the same however they are split into shards."""

from xxhash import xxh3_64_intdigest

from gradnet.tensors.layout import BLOCK, Bytes


class Checksum:
    """The sum of the blocks' hashes, each seeded with its offset."""

    def __init__(self) -> None:
        self.value = 0

    def add(self, flat: Bytes, start: int, stop: int) -> None:
        """Take in the shard `flat[start:stop]`."""
        view = flat.data
        hashes = (xxh3_64_intdigest(view[at : at + BLOCK], at) for at in range(start, stop, BLOCK))
        self.value = sum(hashes, self.value) % 2**64


def checksum_of(flat: Bytes) -> int:
    checksum = Checksum()
    checksum.add(flat, 0, len(flat))
    return checksum.value
