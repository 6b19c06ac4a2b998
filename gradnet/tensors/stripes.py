"""Which blocks make up a share, and in which order they travel.

Without an order, a share is one run of blocks. With one, the blocks are lined up as their tensors
become ready in a backward pass. That line is cut into stripes, and each share takes its fraction of
every stripe. So all reducers have work from the first gradient on. No result depends on the order.
"""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gradnet.tensors.framing import Framing
from gradnet.tensors.layout import BLOCK

Order = tuple[int, ...]
"""Indices into a layout's `specs`, the first to be ready first. Tensors left out come last."""


class ShareFraming:
    """The bytes of one share, as its stream carries them. Offsets count from the stream's start."""

    def __init__(self, framing: Framing, blocks: range, order: Order = ()) -> None:
        """`blocks` is the share's part of a plan. With an `order`, it names no blocks itself."""
        self.framing = framing
        self.runs = _striped(_line(framing, order), blocks) if order and blocks else [blocks]
        """Runs of the framing's blocks."""
        self._starts = [0, *itertools.accumulate(map(framing.size, self.runs))]
        self.nbytes = self._starts[-1]

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Where the stream's bytes from `start` to `stop` lie in the whole result."""
        while start < stop:
            index, shift = self._locate(start)
            end = min(stop, self._starts[index + 1])
            yield start + shift, end + shift
            start = end

    def place(self, start: int, stop: int) -> tuple[int, int]:
        """Where the reducer holds the result's stream from `start` on, as far as that is in a row.

        A lone share is held in the order of the layout, as the coordinator retains it that way.
        """
        alone = self.nbytes == self.framing.nbytes
        return next(self.spans(start, stop)) if alone else (start, stop)

    def reducible(self, nbytes: int) -> int:
        """How many of the first `nbytes` can be reduced without the rest."""
        _, shift = self._locate(nbytes)
        return self.framing.reducible(nbytes + shift) - shift

    def cuts(self, blocks: int) -> list[int]:
        """The offsets that divide the stream after every so many `blocks`, with both its ends."""
        offsets, cuts, skipped = self.framing.offsets, [], 0
        for run, start in zip(self.runs, self._starts, strict=False):
            cuts += [start + offsets[at] - offsets[run.start] for at in run[skipped::blocks]]
            skipped = (skipped - len(run)) % blocks
        return [*cuts, self.nbytes]

    def _locate(self, at: int) -> tuple[int, int]:
        """The run that holds the offset `at`, and what to add for its offset in the result."""
        index = min(bisect_right(self._starts, at), len(self.runs)) - 1
        return index, self.framing.offsets[self.runs[index].start] - self._starts[index]


@lru_cache(maxsize=4)
def _line(framing: Framing, order: Order) -> NDArray[np.intp]:
    """All blocks, in the order in which the last of each one's tensors is ready."""
    turns, last = {tensor: turn for turn, tensor in enumerate(order)}, len(order)
    ready = np.zeros(len(framing.blocks), np.intp)
    for start, stop, _, tensor in framing.layout.spans:
        if start < stop:
            touched = ready[start // BLOCK : -(-stop // BLOCK)]
            np.maximum(touched, turns.get(tensor, last), out=touched)
    ready[-1] = last + 1  # It may be short, and any block after it would be misaligned.
    return np.argsort(ready, kind="stable")


def _striped(line: NDArray[np.intp], part: range) -> list[range]:
    """Write the stripes below one another, and number the places column by column.

    Any range of those numbers then has an equal part of each stripe, to within one block.
    """
    stripes = math.isqrt(2 * len(line))  # More would start sooner, but make the runs shorter.
    width, longer = divmod(len(line), stripes)
    column, stripe = np.divmod(np.arange(part.start, part.stop), stripes)
    blocks = line[np.sort(stripe * width + np.minimum(stripe, longer) + column)]
    breaks = np.flatnonzero(np.diff(blocks) != 1)
    firsts, lasts = blocks[[0, *(breaks + 1)]], blocks[[*breaks, -1]]
    return list(map(range, firsts.tolist(), (lasts + 1).tolist()))
