"""Paces a contributor's uploads by the results that come back, and keeps its shares level.

Left to TCP, the streams would get equal rates where the plan wants unequal ones, and their bursts
would overflow the reducers' queues. Here no upload is further than its window ahead of the share
whose result is least complete.
"""

import asyncio
import math
from dataclasses import dataclass

from gradnet.protocol.traffic import Share

STUCK_SECONDS = 0.25
"""After so long without progress the shares go on separately, so that only the reducer
that has stalled sees a stall."""


@dataclass(slots=True)
class Lane:
    """One share's progress. Sizes are in bytes."""

    size: int
    window: int
    shard: int
    done: float = 0.0
    """The fraction of its result that has been downloaded."""
    wanted: float = math.inf
    """The fraction that its upload is waiting for."""
    waiter: "asyncio.Future[None] | None" = None


class UploadPacer:
    def __init__(self, sizes: dict[Share, int]) -> None:
        self.lanes = {s: Lane(size, s.window or size, s.shard) for s, size in sizes.items()}
        self._loop = asyncio.get_running_loop()
        self._least = 0.0
        self._coupled = True
        self._watch = self._loop.call_later(STUCK_SECONDS, self._check_stuck, 0.0)

    async def allowance(self, lane: Lane, sent: int) -> int:
        """Wait until a shard beyond `sent` may go out. Returns the offset up to which it may."""
        wanted = (min(sent + lane.shard, lane.size) - lane.window) / lane.size
        if self._progress(lane) < wanted:
            lane.wanted, lane.waiter = wanted, self._loop.create_future()
            await lane.waiter
        return min(lane.size, round(self._progress(lane) * lane.size) + lane.window)

    def downloaded(self, lane: Lane, nbytes: int) -> None:
        """`nbytes` of the share's result are here, in all."""
        was_last, lane.done = lane.done <= self._least, nbytes / lane.size
        if not self._coupled:
            self._wake(lane)
        elif was_last:
            self._least = least = min([each.done for each in self.lanes.values()])
            for each in self.lanes.values():
                if each.wanted <= least:
                    self._wake(each)

    def close(self) -> None:
        self._watch.cancel()

    def _check_stuck(self, before: float) -> None:
        if self._least > before:
            self._watch = self._loop.call_later(STUCK_SECONDS, self._check_stuck, self._least)
            return
        self._coupled = False
        for lane in self.lanes.values():
            self._wake(lane)

    def _progress(self, lane: Lane) -> float:
        return self._least if self._coupled else lane.done

    def _wake(self, lane: Lane) -> None:
        if lane.waiter and not lane.waiter.done() and lane.wanted <= self._progress(lane):
            lane.wanted = math.inf
            lane.waiter.set_result(None)
