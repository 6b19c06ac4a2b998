"""Paces a contributor's uploads by the results that come back, and keeps its shares abreast.

Left to TCP, the streams would get equal rates where the plan wants unequal ones, and their bursts
would overflow the reducers' queues. Here no upload is further than its window ahead of the share
that has come the least far.
"""

import asyncio
import math
from dataclasses import dataclass

from gradnet.protocol.traffic import Share

STUCK_SECONDS = 0.25
"""After so long without progress the shares go on separately, so that a stall shows at the reducer
that is concerned and at no other."""


@dataclass(slots=True)
class Lane:
    size: int
    window: int
    shard: int
    back: float = 0.0
    """The part of its result that is here."""
    wanted: float = math.inf
    """The part for which its upload is waiting."""
    waiter: "asyncio.Future[None] | None" = None


class UploadPacer:
    def __init__(self, sizes: dict[Share, int]) -> None:
        self.lanes = {s: Lane(size, s.window or size, s.shard) for s, size in sizes.items()}
        self._loop = asyncio.get_running_loop()
        self._least = 0.0
        self._abreast = True
        self._watch = self._loop.call_later(STUCK_SECONDS, self._look, 0.0)

    async def allowance(self, lane: Lane, sent: int) -> int:
        """How many bytes of a share may have been sent, once that is a shard more than `sent`."""
        wanted = (min(sent + lane.shard, lane.size) - lane.window) / lane.size
        if self._progress(lane) < wanted:
            lane.wanted, lane.waiter = wanted, self._loop.create_future()
            await lane.waiter
        return min(lane.size, round(self._progress(lane) * lane.size) + lane.window)

    def came_back(self, lane: Lane, nbytes: int) -> None:
        """So many bytes of its result are here by now."""
        was_last, lane.back = lane.back <= self._least, nbytes / lane.size
        if not self._abreast:
            self._wake(lane)
        elif was_last:
            self._least = least = min([each.back for each in self.lanes.values()])
            for each in self.lanes.values():
                if each.wanted <= least:
                    self._wake(each)

    def close(self) -> None:
        self._watch.cancel()

    def _look(self, before: float) -> None:
        if self._least > before:
            self._watch = self._loop.call_later(STUCK_SECONDS, self._look, self._least)
            return
        self._abreast = False
        for lane in self.lanes.values():
            self._wake(lane)

    def _progress(self, lane: Lane) -> float:
        return self._least if self._abreast else lane.back

    def _wake(self, lane: Lane) -> None:
        if lane.waiter and not lane.waiter.done() and lane.wanted <= self._progress(lane):
            lane.wanted = math.inf
            lane.waiter.set_result(None)
