"""Memory for large results, used again once nothing refers to it.

Fresh memory costs the kernel a fault and a clearing for each page, which takes longer than
filling it from a socket.
"""

import os
import tempfile
import weakref
from collections import deque

import numpy as np

from gradnet.tensors.layout import Bytes

_SMALL_BYTES = 2**20  # Below this the allocator does as well.


class BufferPool:
    """Hands out buffers, and keeps the one that was freed last for the next `take`."""

    def __init__(self) -> None:
        self._free: deque[Bytes] = deque(maxlen=1)

    def take(self, nbytes: int) -> Bytes:
        """Uninitialized bytes, which belong to the caller for as long as any view of them lives."""
        if nbytes < _SMALL_BYTES:
            return np.empty(nbytes, np.uint8)
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) != nbytes:
            memory = np.empty(nbytes, np.uint8)
        # Through a memoryview, so that NumPy makes later views refer to `taken`, not to `memory`.
        taken = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(taken, self._free.append, memory)
        return taken


def on_disk(nbytes: int) -> Bytes:
    """Uninitialized bytes in a temporary file, for a result that has long to wait."""
    if not nbytes:
        return np.empty(0, np.uint8)
    with tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # Else a full disk would show as a crash, on writing.
            os.posix_fallocate(file.fileno(), 0, nbytes)
        return np.asarray(np.memmap(file, np.uint8, "w+", shape=nbytes))
