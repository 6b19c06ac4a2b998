"""The arrays that a joiner holds already, so that a donor sends only those that differ.

Arrays go by their content, and not by their names. An inventory lists one hash for each.
"""

from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
from xxhash import xxh3_128

from gradnet.errors import StateError
from gradnet.tensors.layout import Array
from gradnet.tensors.state import FlatState, dtype_name, encoded

_HASH_BYTES = 16
_SMALLEST = 4 * _HASH_BYTES  # A smaller array costs less to send than to list.


class OutdatedInventoryError(StateError):
    """The joiner has changed an array since it listed that."""


def inventory_of(flat: FlatState, max_bytes: int) -> bytes:
    """If not all arrays fit in `max_bytes`, it lists the largest."""
    largest = sorted(_worth_listing(flat).values(), key=lambda array: -array.nbytes)
    return b"".join(map(_hash, largest[: max_bytes // _HASH_BYTES]))


def held_by_all(flat: FlatState, inventories: list[bytes]) -> dict[int, bytes]:
    """The hashes of the arrays that all these inventories list, by their index in `flat`."""
    left = _counted(inventories[0]) if inventories else Counter()
    for inventory in inventories[1:]:
        left &= _counted(inventory)
    if not left:
        return {}
    held = {}
    for index, array in _worth_listing(flat).items():
        if left[digest := _hash(array)]:
            left[digest] -= 1
            held[index] = digest
    return held


def copier(read: Callable[[], FlatState]) -> Callable[[bytes], Array]:
    """A function that gives a copy of the array with a hash, from the state that `read` gives.

    It gives each array only once, so that a short snapshot can't take up much memory.
    """
    by_hash: defaultdict[bytes, list[Array]] = defaultdict(list)

    def copy(digest: bytes) -> Array:
        if not by_hash:
            for array in _worth_listing(read()).values():
                by_hash[_hash(array)].append(array)
        if not by_hash[digest]:
            raise OutdatedInventoryError("the donor left out an array that this peer lacks")
        return by_hash[digest].pop().copy()

    return copy


def _worth_listing(flat: FlatState) -> dict[int, Array]:
    return {index: array for index, array in enumerate(flat.arrays) if array.nbytes >= _SMALLEST}


def _counted(inventory: bytes) -> Counter[bytes]:
    return Counter(inventory[at : at + _HASH_BYTES] for at in range(0, len(inventory), _HASH_BYTES))


def _hash(array: Array) -> bytes:
    digest = xxh3_128(encoded((dtype_name(array), array.shape)))
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()
