"""A gradient that is sent while the backward pass is still making it."""

import asyncio
from collections.abc import Callable, Mapping

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from gradnet.tensors.layout import Array, Layout, overlapping
from gradnet.tensors.packing import Packed


class EarlyGradient(Packed):
    """A guess at the next contribution, which is supplied tensor by tensor.

    The caller may change its arrays at any moment. So each piece is copied and hashed as it is
    read, and the guess stands only if the gradient that is handed in has those very bytes.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, [None] * len(layout.specs))
        self._sizes = {span.tensor: span.stop - span.start for span in layout.spans}
        self._missing = set(self._sizes)
        self._grown = asyncio.Event()
        self._read: list[tuple[Layout, int, int, int]] = []  # Each piece's place and hash.
        self._final: Packed | None = None

    def supply(self, arrays: Mapping[int, Array], wait: Callable[[], None] | None = None) -> None:
        """Add contiguous arrays, by their index in the layout's `specs`.

        If a device is still filling them, `wait` blocks until it has finished.
        """
        if wait:
            filled = asyncio.get_running_loop().run_in_executor(None, wait)
            filled.add_done_callback(lambda _: self.supply(arrays))
            return
        for index, array in arrays.items():
            if index in self._missing and array.nbytes == self._sizes[index]:
                self._bytes[index] = array.reshape(-1).view(np.uint8)
                self._missing.remove(index)
        self._wake()

    def complete(self, gradient: Packed) -> None:
        """Read the rest from the gradient that the caller has handed in."""
        self._final, self._bytes, self._missing = gradient, [], set()
        self._wake()

    def matches(self) -> bool:
        """Whether all that was read before `complete` is that gradient's. Any thread may ask."""
        assert self._final
        for layout, start, stop, expected in self._read:
            actual = xxh3_64()
            for piece in self._final.views(layout, start, stop):
                actual.update(piece)
            if actual.intdigest() != expected:
                return False
        return True

    async def wait_for(self, layout: Layout, start: int, stop: int) -> None:
        """Until the bytes from `start` to `stop` in `layout` can be read."""
        needed = {span.tensor for span in overlapping(layout.spans, start, stop)}
        while not needed.isdisjoint(self._missing):
            await self._grown.wait()

    def views(self, layout: Layout, start: int, stop: int) -> list[memoryview]:
        if self._final:
            return self._final.views(layout, start, stop)
        copy = b"".join(super().views(layout, start, stop))
        self._read.append((layout, start, stop, xxh3_64_intdigest(copy)))
        return [memoryview(copy)]

    def _wake(self) -> None:
        self._grown.set()
        self._grown.clear()
