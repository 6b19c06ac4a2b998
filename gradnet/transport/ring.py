"""Ring buffers in memory that two processes share. Only Linux has what they need.

The memory is an anonymous file (a memfd), so it has no name, and it is gone once both processes
have unmapped it or have ended. Its size is sealed: neither can make the other's reads fault.
"""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gradnet.tensors.layout import Bytes

RING_BYTES = 2 * 2**20

_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value
_SEAL_FUTURE_WRITE = 0x10  # No write but by the mappings that exist. Python 3.13 has a name for it.


class Ring:
    """One process's view of a ring. It holds the bytes from `start` to `stop` of all that pass.

    The file is mapped twice in a row, so those bytes are contiguous even where they wrap around.
    """

    def __init__(self, file: int, writable: bool) -> None:
        """The caller may close `file` afterwards. Raises `OSError`."""
        self.start = self.stop = 0
        self.on_skip: Callable[[], None] | None = None
        self._memory = _map_twice(file, writable)

    def __len__(self) -> int:
        return min(max(0, self.stop - self.start), RING_BYTES)

    def content(self) -> Bytes:
        at = self.start % RING_BYTES
        return self._memory[at : at + len(self)]

    def room(self) -> Bytes:
        at = self.stop % RING_BYTES
        return self._memory[at : at + RING_BYTES - len(self)]

    def skip(self, count: int) -> None:
        """Give up the first `count` bytes of the content, which the writer may then overwrite."""
        self.start += count
        if self.on_skip:
            self.on_skip()


def new_file() -> int:
    """The descriptor of a file for one ring. It takes no memory yet."""
    if sys.platform != "linux":
        raise NotImplementedError
    file = os.memfd_create("gradnet", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(file, RING_BYTES)
    except OSError:
        os.close(file)
        raise
    return file


def seal(file: int, against_writers: bool) -> None:
    """Fix the file's size for good, and perhaps let only the present mappings write to it."""
    if sys.platform != "linux":
        raise NotImplementedError
    import fcntl

    seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals | (_SEAL_FUTURE_WRITE if against_writers else 0))


def allocate(file: int) -> None:
    """Give another process's file its memory. Raises `OSError` if a use of it might fault."""
    if sys.platform != "linux":
        raise NotImplementedError
    import fcntl

    sealed = fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
    if not sealed or os.fstat(file).st_size != RING_BYTES:
        raise OSError("the file is no ring")
    os.posix_fallocate(file, 0, RING_BYTES)


def _map_twice(file: int, writable: bool) -> Bytes:
    """The `mmap` module can't choose an address, and would keep a descriptor open for each ring."""
    if sys.platform != "linux":
        raise NotImplementedError
    libc, size = _libc(), 2 * RING_BYTES
    address = libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), "no addresses are left for a ring")
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _unmap, address, size, os.getpid()).atexit = False
    access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    for at in (address, address + RING_BYTES):
        if libc.mmap(at, RING_BYTES, access, mmap.MAP_SHARED | _MAP_FIXED, file, 0) != at:
            raise OSError(ctypes.get_errno(), "a ring can't be mapped")
    # A forked child, such as a data loader's worker, must neither keep the memory nor write to it.
    if libc.madvise(address, size, mmap.MADV_DONTFORK):
        raise OSError(ctypes.get_errno(), "a ring can't be kept from forked children")
    view = memoryview(memory)
    return np.frombuffer(view if writable else view.toreadonly(), np.uint8)


def _unmap(address: int, size: int, pid: int) -> None:
    if os.getpid() == pid:  # A forked child may have something else at that address.
        _libc().munmap(address, size)


@cache
def _libc() -> ctypes.CDLL:
    libc, number = ctypes.CDLL(None, use_errno=True), ctypes.c_int
    region: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes = [*region, number, number, number, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.madvise.argtypes = [*region, number]
    libc.munmap.argtypes = region
    return libc
