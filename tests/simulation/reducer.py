"""A reducer that notes which contributions it was given, where the real one would sum them."""

import zlib
from functools import partial

from gradnet.protocol import events
from tests.simulation.batches import PIECES, numbers_in, payload_of


class FakeReducer:
    def __init__(self, batches, report):
        self.order = None
        self.reduced = False
        self.out_of_memory = False
        """Whether the next attempt fails for want of memory."""
        self._batches = batches
        self._report = report
        self._pieces = {}
        self._streams = []

    def starved(self):
        if not self.order or self.reduced:
            return set()
        done = min(map(len, self._pieces.values()))
        return {name for name, pieces in self._pieces.items() if len(pieces) == done}

    def begin(self, order):
        assert self.order is None, "two attempts at once"
        self.order, self.reduced = order, False
        self._pieces = {name: [] for name in order.contributions}
        if self.out_of_memory:
            self.out_of_memory = False
            self._report(order, events.NoMemory())
        elif order.inline:
            for name, contribution in order.contributions.items():
                self._pieces[name] = numbers_in(contribution.data) * PIECES
            self._reduce()

    def end(self):
        for stream in self._streams:
            stream.close()
        self.order, self._streams = None, []

    def accept(self, stream, name, plan):
        """Serve a peer's upload and download, which share one connection here."""
        order = self.order
        under_way = order and (order.step, order.attempt) == (plan.step, plan.attempt)
        if not under_way or name not in order.contributions:
            stream.close()
            return
        self._streams.append(stream)
        stream.on_data = partial(self._piece, order, name)
        stream.on_close = partial(self._stream_closed, order, name)

    def _piece(self, order, name, number):
        self._pieces[name].append(number)
        self._report(order, events.Uploading(name, order.layout.nbytes // PIECES))
        self._reduce()
        if len(self._pieces[name]) == PIECES:
            self._report(order, events.Uploaded(name))

    def _stream_closed(self, order, name):
        if len(self._pieces[name]) < PIECES:
            self._report(order, events.Broke(name, "it ended short"))

    def _reduce(self):
        done = min(map(len, self._pieces.values()))
        if done < PIECES - 1:  # Non-finite values lie in the middle.
            return
        numbers = {name: pieces[0] for name, pieces in self._pieces.items()}
        if culprits := [name for name, n in numbers.items() if not self._batches[n].finite]:
            self._report(self.order, events.NonFinite(culprits))
        elif done == PIECES:
            self.reduced = True
            payload = payload_of(numbers.values())
            for stream in self._streams:
                stream.send(payload)
            self._report(self.order, events.Reduced(payload, zlib.crc32(payload), ()))
