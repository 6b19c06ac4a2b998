"""Measures a link by the bytes that the other end of a stream sends back."""

import asyncio
import contextlib
import time
from collections import deque

from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.loop import together
from gradnet.transport.stream import Stream

_ECHO_BYTES = 64 * 1024
_QUEUE_SECONDS = 0.008
_UNCOUNTED_FRACTION = 0.4  # Of an echo's time. TCP's slow start and shapers' bursts fall in it.


async def echoed_rate(stream: Stream, seconds: float) -> float:
    """The bytes a second that come back. An echo has no end, so abort the stream afterwards.

    No more is under way than came back in the last few round trips. That fills the link without
    overflowing a queue, after which TCP could stand still for as long as the whole echo lasts.
    """
    count_from = time.perf_counter() + _UNCOUNTED_FRACTION * seconds
    horizon = 3 * stream.round_trip + _QUEUE_SECONDS
    counted = under_way = window = 0
    arrived = asyncio.Event()

    async def send() -> None:
        nonlocal under_way
        await stream.write(StreamHeader(HeaderKind.ECHO).pack())
        zeros = memoryview(bytes(_ECHO_BYTES))
        while True:
            while (room := max(window, _ECHO_BYTES // 4) - under_way) < _ECHO_BYTES // 8:
                arrived.clear()
                await arrived.wait()
            under_way += len(piece := zeros[:room])
            await stream.write(piece)
            await asyncio.sleep(0)

    async def receive() -> None:
        nonlocal counted, under_way, window
        view = memoryview(bytearray(4 * _ECHO_BYTES))
        recent: deque[tuple[float, int]] = deque()
        while count := await stream.read_into(view):
            recent.append((now := time.perf_counter(), count))
            under_way, window = under_way - count, window + count
            while recent[0][0] < now - horizon:
                window -= recent.popleft()[1]
            counted += count if now > count_from else 0
            arrived.set()
        raise ConnectionResetError("the connection closed")

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await together(send(), receive())
    return counted / max(time.perf_counter() - count_from, 1e-3)
