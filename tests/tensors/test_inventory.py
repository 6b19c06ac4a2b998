"""A snapshot leaves out the arrays that its joiners hold."""

import numpy as np
import pytest

from gradnet.tensors.inventory import OutdatedInventoryError, copier, held_by_all, inventory_of
from gradnet.tensors.state import flatten_state, pack_state, unpack_state

A, B = np.arange(1000.0), np.ones(1000)


def packed_for(state, *joiners, max_bytes=1000):
    flat = flatten_state(state)
    inventories = [inventory_of(flatten_state(joiner), max_bytes) for joiner in joiners]
    return pack_state(flat, held_by_all(flat, inventories))


def unpacked(packed, own):
    return unpack_state(packed, own, held=copier(lambda: flatten_state(own)))


@pytest.mark.parametrize(
    ("own", "sent"),
    [
        ([A, B, B], 0),
        ([B, B, A], 0),
        ([A, B], 1),
        ([A.reshape(10, 100), B.view(np.int64), np.repeat(B, 2)[::2]], 2),
        ([], 3),
    ],
    ids=["all", "moved", "one of two", "other shape, dtype and strides", "none"],
)
def test_only_what_the_joiner_lacks_travels_and_it_gets_copies(own, sent):
    packed = packed_for([A, B, B], own)
    assert len(packed) // A.nbytes == sent
    state = unpacked(packed, own)
    np.testing.assert_array_equal(state, [A, B, B])
    assert not any(np.shares_memory(new, old) for new in state for old in own)


def test_a_snapshot_for_two_joiners_serves_both():
    packed = packed_for([A, B], [A, B], [B])
    assert len(packed) // A.nbytes == 1
    np.testing.assert_array_equal(unpacked(packed, [B]), [A, B])


def test_a_short_inventory_lists_the_largest():
    assert len(packed_for([A[:10], A], [A[:10], A], max_bytes=16)) < A.nbytes


def test_an_array_that_has_changed_since_is_noticed():
    with pytest.raises(OutdatedInventoryError):
        unpacked(packed_for([A], [A]), [A + 1])
