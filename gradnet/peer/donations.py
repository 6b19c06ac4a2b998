"""Snapshots of the state that joiners fetch straight from this peer."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from aiohttp import web

from gradnet.tensors.layout import Bytes
from gradnet.transport import routes
from gradnet.transport.responses import cut, http_error, whole_number

_WRITE_BYTES = 64 * 1024


class _Offer(NamedTuple):
    joiner: int
    packed: Bytes
    expiry: asyncio.TimerHandle
    patience: float


class Donations:
    """`caller_of` gives the member behind a request, or raises an HTTP error."""

    def __init__(self, caller_of: Callable[[web.Request], int]) -> None:
        self.joiners: dict[int, int] = {}
        """By transfer: the nodes that will fetch a snapshot, which is yet to be taken."""
        self._caller_of = caller_of
        self._offers: dict[int, _Offer] = {}

    def routes(self) -> list[web.RouteDef]:
        return [web.get(routes.STATE, self._download, allow_head=False)]

    def offer(self, transfer: int, packed: Bytes, patience: float) -> None:
        """Hold `packed` until its joiner has it, or has kept it waiting for `patience`."""
        expiry = asyncio.get_running_loop().call_later(patience, self._offers.pop, transfer)
        self._offers[transfer] = _Offer(self.joiners.pop(transfer), packed, expiry, patience)

    def clear(self) -> None:
        self.joiners.clear()
        while self._offers:
            self._offers.popitem()[1].expiry.cancel()

    async def _download(self, request: web.Request) -> web.StreamResponse:
        caller = self._caller_of(request)
        transfer = whole_number(request.match_info["transfer"], "the transfer")
        if not (offer := self._offers.get(transfer)) or offer.joiner != caller:
            raise http_error(web.HTTPConflict, f"transfer {transfer} doesn't wait for this peer")
        self._offers.pop(transfer).expiry.cancel()
        response = web.StreamResponse()
        response.content_length = len(offer.packed)
        with contextlib.suppress(OSError):
            await response.prepare(request)
            for start in range(0, len(offer.packed), _WRITE_BYTES):
                async with asyncio.timeout(12 * offer.patience):  # It may wait for a whole buffer.
                    await response.write(offer.packed.data[start : start + _WRITE_BYTES])
            return response
        cut(request)
        return response
