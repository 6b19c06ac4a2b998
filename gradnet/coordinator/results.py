"""Sends retained results to a peer that is behind.

The body holds, for each step, the length of its encoded `Commit` (4 bytes, big-endian), that
commit, and the result's bytes. A length of 0 ends it.
"""

import contextlib
from dataclasses import replace

from aiohttp import web

from gradnet.protocol.history import History
from gradnet.protocol.wire import Encoder
from gradnet.transport.server import http_error, whole_number

_WRITE_BYTES = 2**20


async def send_results(request: web.Request, history: History) -> web.StreamResponse:
    first, last = (whole_number(request.match_info[key], key) for key in ("first", "last"))
    if history.get(first) is None:
        raise http_error(web.HTTPGone, f"the result of step {first} is not held")
    response, encoder = web.StreamResponse(), Encoder()
    with contextlib.suppress(OSError):
        await response.prepare(request)
        for step in range(first, last + 1):
            if (delivery := history.get(step)) is None:
                break
            commit = encoder.encode(replace(delivery.commit, data=None))
            await response.write(len(commit).to_bytes(4) + commit)
            for start in range(0, delivery.commit.nbytes, _WRITE_BYTES):
                await response.write(memoryview(delivery.payload)[start : start + _WRITE_BYTES])
        await response.write_eof(bytes(4))
    return response
