"""Sends retained results to a peer that is behind."""

import asyncio
from dataclasses import replace

from gradnet.protocol.history import History
from gradnet.protocol.wire import Encoder
from gradnet.transport.stream import Header, Kind, Stream

_WRITE_BYTES = 2**20


async def send_results(stream: Stream, header: Header, history: History) -> None:
    """Answer a `RESULTS`."""
    encoder = Encoder()
    for step in range(header.first, header.second + 1):
        if not history.get(step) or (commit := history.commit(step)) is None:
            break
        encoded = encoder.seal(replace(commit, data=None))
        await stream.write(Header(Kind.RESULT, len(encoded)).pack(), encoded)
        for start in range(0, commit.nbytes, _WRITE_BYTES):
            if (piece := _piece(history, step, start)) is None:
                raise ConnectionAbortedError(f"the result of step {step} is no longer held")
            await stream.write(piece)
            await asyncio.sleep(0)
    await stream.write(Header(Kind.DONE).pack())


def _piece(history: History, step: int, start: int) -> bytes | None:
    """Looked up and copied each time, so that a slow reader keeps no dropped result in memory."""
    delivery = history.get(step)
    return bytes(memoryview(delivery.payload)[start : start + _WRITE_BYTES]) if delivery else None
