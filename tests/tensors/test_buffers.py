import numpy as np
import pytest

from gradnet.tensors.buffers import BufferPool

SIZE = 2**21


def test_memory_is_used_again_once_nothing_refers_to_it():
    buffers = BufferPool()
    address = buffers.take(SIZE).ctypes.data
    rival = np.empty(SIZE, np.uint8)
    assert buffers.take(SIZE).ctypes.data == address != rival.ctypes.data
    assert len(buffers.take(SIZE + 8)) == SIZE + 8


def as_tensor(flat):
    return pytest.importorskip("torch").from_numpy(flat)


@pytest.mark.parametrize(
    "keep", [lambda flat: flat[8:].view(np.float32)[::2], lambda flat: flat.data, as_tensor]
)
def test_memory_is_not_used_again_while_a_view_of_it_lives(keep):
    buffers = BufferPool()
    flat = buffers.take(SIZE)
    flat[:] = 0
    kept = keep(flat)
    del flat
    buffers.take(SIZE)[:] = 1
    assert not np.asarray(kept).any()
