"""Paces a contributor's uploads by the results that come back, and keeps its shares level.

Left to TCP, the streams would get equal rates where the plan wants unequal ones, and their bursts
would overflow the reducers' queues. Here no upload is further than its window ahead of the share
whose result is least complete.
"""

import asyncio
import math
from dataclasses import dataclass

from gradnet.protocol.fields import Share

STUCK_SECONDS = 0.25
"""After so long without progress the shares go on separately, so that only the reducer
that has stalled sees a stall. They are coupled again once all move, as after a wait for the
backward pass."""


@dataclass(slots=True)
class ShareProgress:
    """One share's progress. Sizes are in bytes."""

    size: int
    window: int
    min_shard_bytes: int
    done: float = 0.0
    """The fraction of its result that has been downloaded."""
    wanted: float = math.inf
    """The fraction that its upload is waiting for."""
    waiter: "asyncio.Future[None] | None" = None


class UploadPacer:
    def __init__(self, sizes: dict[Share, int]) -> None:
        self.shares = {
            s: ShareProgress(size, s.window or size, s.min_shard_bytes) for s, size in sizes.items()
        }
        self._loop = asyncio.get_running_loop()
        self._least = 0.0
        self._coupled = True
        self._watch = self._loop.call_later(STUCK_SECONDS, self._check_stuck, 0.0)

    async def allowance(self, share: ShareProgress, sent: int) -> int:
        """Wait until a shard beyond `sent` may go out. Returns the offset up to which it may."""
        wanted = (min(sent + share.min_shard_bytes, share.size) - share.window) / share.size
        while self._pace(share) < wanted:  # It can fall again, when the shares are coupled anew.
            share.wanted, share.waiter = wanted, self._loop.create_future()
            await share.waiter
        return min(share.size, round(self._pace(share) * share.size) + share.window)

    def downloaded(self, share: ShareProgress, nbytes: int) -> None:
        """`nbytes` of the share's result are here, in all."""
        was_last, share.done = share.done <= self._least, nbytes / share.size
        if not self._coupled:
            self._wake(share)
        elif was_last:
            self._least = least = min([each.done for each in self.shares.values()])
            for each in self.shares.values():
                if each.wanted <= least:
                    self._wake(each)

    def close(self) -> None:
        self._watch.cancel()

    def _check_stuck(self, before: float) -> None:
        self._least = min(share.done for share in self.shares.values())
        self._coupled = self._least > before
        self._watch = self._loop.call_later(STUCK_SECONDS, self._check_stuck, self._least)
        for share in self.shares.values():
            self._wake(share)

    def _pace(self, share: ShareProgress) -> float:
        return self._least if self._coupled else share.done

    def _wake(self, share: ShareProgress) -> None:
        if share.waiter and not share.waiter.done() and share.wanted <= self._pace(share):
            share.wanted = math.inf
            share.waiter.set_result(None)
