"""Sends retained results to a peer that is behind.

The body holds, for each step, the length of its encoded `Commit` (4 bytes, big-endian), that
commit, and the result's bytes. A length of 0 ends it.
"""

import contextlib
from dataclasses import replace

from aiohttp import web

from gradnet.protocol.history import History
from gradnet.protocol.wire import Encoder
from gradnet.transport.responses import cut, http_error, whole_number

_WRITE_BYTES = 2**20


async def send_results(request: web.Request, history: History) -> web.StreamResponse:
    first, last = (whole_number(request.match_info[key], key) for key in ("first", "last"))
    if history.get(first) is None:
        raise http_error(web.HTTPGone, f"the result of step {first} is not held")
    response, encoder = web.StreamResponse(), Encoder()
    with contextlib.suppress(OSError):
        await response.prepare(request)
        for step in range(first, last + 1):
            if not history.get(step) or (commit := history.commit(step)) is None:
                break
            encoded = encoder.encode(replace(commit, data=None))
            await response.write(len(encoded).to_bytes(4) + encoded)
            for start in range(0, commit.nbytes, _WRITE_BYTES):
                if (piece := _piece(history, step, start)) is None:
                    cut(request)
                    return response
                await response.write(piece)
        await response.write_eof(bytes(4))
    return response


def _piece(history: History, step: int, start: int) -> bytes | None:
    """Looked up and copied each time, so that a slow reader keeps no dropped result in memory."""
    delivery = history.get(step)
    return bytes(memoryview(delivery.payload)[start : start + _WRITE_BYTES]) if delivery else None
