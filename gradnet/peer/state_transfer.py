"""Snapshots of the state that joiners fetch straight from this peer."""

import asyncio
from typing import NamedTuple

from gradnet.tensors.layout import Bytes
from gradnet.transport.headers import StreamHeader
from gradnet.transport.serving import RequestRefusedError
from gradnet.transport.stream import Stream

_WRITE_BYTES = 64 * 1024


class _Offer(NamedTuple):
    joiner: int
    packed: Bytes
    expiry: asyncio.TimerHandle
    stall_timeout: float


class OfferedSnapshots:
    def __init__(self) -> None:
        self._offers: dict[int, _Offer] = {}

    def offer(self, transfer: int, joiner: int, packed: Bytes, stall_timeout: float) -> None:
        """Hold `packed` until the node `joiner` asks for it, but only for `stall_timeout`."""
        if repeated := self._offers.get(transfer):
            repeated.expiry.cancel()
        expiry = asyncio.get_running_loop().call_later(stall_timeout, self._offers.pop, transfer)
        self._offers[transfer] = _Offer(joiner, packed, expiry, stall_timeout)

    def clear(self) -> None:
        while self._offers:
            self._offers.popitem()[1].expiry.cancel()

    async def send(self, stream: Stream, header: StreamHeader, dialler: int) -> None:
        """Answer a `TAKE_STATE`."""
        if not (offer := self._offers.get(header.first)) or offer.joiner != dialler:
            raise RequestRefusedError
        self._offers.pop(header.first).expiry.cancel()
        for start in range(0, len(offer.packed), _WRITE_BYTES):
            # Generous, as one write may have to wait until the socket's whole buffer has drained.
            async with asyncio.timeout(12 * offer.stall_timeout):
                await stream.write(offer.packed.data[start : start + _WRITE_BYTES])
            await asyncio.sleep(0)
