"""The connections among a site's ranks: plain messages, and tensors in host memory.

They are a Gloo group of their own, whatever backend the model uses. So they take no device memory,
never mix with the model's collectives, and may be used by the peer's threads.
"""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from gradnet.errors import DisconnectedError
from gradnet.errors.wording import duration
from gradnet.tensors.state import flatten_state, pack_state, unpack_state
from gradnet.torch.site.cuts import Cut

SAME_CALLS = "Every rank of a site must make the same calls, in the same order"

_PACKET_BYTES = 2048  # A message's length and its beginning. Most messages fit.

_Transfer = tuple[Any, int] | None
"""Gloo's work, and the other rank. An empty tensor has none."""


class SiteLostError(DisconnectedError):
    """A rank has gone, or hangs."""


class Wires:
    def __init__(self, rank: int, size: int) -> None:
        self.timeout = timedelta()
        self._rank, self._size = rank, size
        self._group: Any = None
        self._lost = "it was never connected"

    def connect(self, groups: Sequence[Any], device: torch.device) -> None:
        """`groups` together span the site. The first gives the timeout."""
        name = torch.tensor([secrets.randbits(62)], device=device)
        for group in groups:  # The store may still hold the addresses from before a restart.
            distributed.all_reduce(name, distributed.ReduceOp.MAX, group)
        c10d: Any = distributed.distributed_c10d
        store = c10d.PrefixStore(f"gradnet/{name.item()}", c10d._get_default_store())
        self.timeout = groups[0]._get_backend(device).options._timeout
        self._group = c10d.ProcessGroupGloo(store, self._rank, self._size, self.timeout)

    def abandon(self, why: str) -> None:
        """Close the connections, so that no other rank waits for this one."""
        if self._group:
            self._group, self._lost = None, why

    def send(self, ranks: Sequence[int], message: object) -> None:
        packed = pack_state(flatten_state(message))
        data = np.zeros(max(_PACKET_BYTES, 8 + len(packed)), np.uint8)
        data[:8].view(np.int64)[0], data[8 : 8 + len(packed)] = len(packed), packed
        parts = torch.from_numpy(data).tensor_split([_PACKET_BYTES])
        self._finish([self._begin("send", part, rank) for rank in ranks for part in parts])

    def receive(self, rank: int) -> Any:
        first = np.empty(_PACKET_BYTES, np.uint8)
        self._finish([self._begin("recv", torch.from_numpy(first), rank)])
        rest = np.empty(max(0, 8 + first[:8].view(np.int64)[0] - _PACKET_BYTES), np.uint8)
        self._finish([self._begin("recv", torch.from_numpy(rest), rank)])
        return unpack_state(np.concatenate([first[8:], rest]))

    def collect(self, pieces: Sequence[tuple[Tensor, Cut]], tag: int = 0) -> list[Tensor]:
        """On rank 0, the whole tensors. Each thread needs a `tag` of its own."""
        if self._rank:
            sent = (piece for piece, cut in pieces if cut.counts)
            self._finish([self._begin("send", piece.cpu(), 0, tag) for piece in sent])
            return []
        wholes, transfers, copies = [], [], []
        for piece, cut in pieces:
            wholes.append(whole := piece.new_empty(cut.whole_shape(piece), device="cpu"))
            cut.piece_of(whole).copy_(piece)
            for rank in {cut.pieces.index(each) for each in cut.pieces} - {0}:
                place = cut.piece_of(whole, rank)
                copies.append((place, received := place.contiguous()))
                transfers.append(self._begin("recv", received, rank, tag))
        self._finish(transfers)
        for place, received in copies:
            place.copy_(received)
        return wholes

    def spread(self, tensors: Sequence[tuple[Tensor, Cut | None]]) -> None:
        """Rank 0 gives whole tensors, and the others give room for their pieces.

        A tensor without a cut passes from each rank to the next, so that all copy at once.
        """
        arrivals = [
            self._begin("recv", tensor, 0 if cut else self._rank - 1) if self._rank else None
            for tensor, cut in tensors
        ]
        departures = []
        for (tensor, cut), arrival in zip(tensors, arrivals, strict=True):
            self._finish([arrival])
            if cut and not self._rank:
                others = range(1, self._size)
                departures += [self._begin("send", cut.piece_of(tensor, n), n) for n in others]
            elif not cut and self._rank + 1 < self._size:
                departures.append(self._begin("send", tensor, self._rank + 1))
        self._finish(departures)

    def _begin(self, verb: str, tensor: Tensor, rank: int, tag: int = 0) -> _Transfer:
        if not tensor.numel():
            return None
        data = tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
        with self._talking_to(rank):
            return getattr(self._group, verb)([data], rank, tag), rank

    def _finish(self, transfers: list[_Transfer]) -> None:
        try:
            for transfer, rank in filter(None, transfers):
                with self._talking_to(rank):
                    transfer.wait(self.timeout)
        finally:  # In a traceback, they would keep the connections open.
            transfer = None
            transfers.clear()

    @contextlib.contextmanager
    def _talking_to(self, rank: int) -> Iterator[None]:
        if not self._group:
            raise SiteLostError(f"this site is lost: {self._lost}")
        try:
            yield
        except RuntimeError as error:
            late = (
                f"rank {self._rank} has waited {duration(self.timeout.total_seconds())} for rank "
                f"{rank}. {SAME_CALLS}. If a rank has work that takes so long, such as an "
                "evaluation, give init_process_group a longer timeout"
            )
            self.abandon(late if "Timed out" in str(error) else f"rank {rank} has gone")
            raise SiteLostError(f"this site is lost: {self._lost}") from error
