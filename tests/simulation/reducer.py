"""A reducer that notes which contributions it was given, where the real one would sum them."""

from functools import partial

from gradnet.protocol import messages as m
from gradnet.protocol.timing import stall_timeout
from tests.simulation.batches import PIECES, checksum_of, numbers_in, payload_of


class FakeReducer:
    """Reduces one share at a time, in any process. `report` takes a message."""

    def __init__(self, world, process, report):
        self.order = self.result = None
        self.out_of_memory = False
        """Whether the next attempt fails for want of memory."""
        self.pieces = {}
        self.on_piece = lambda: None
        self._world = world
        self._process = process
        self._report = report
        self._streams = {}
        self._early = []  # A plan may outrun the reducer's order.
        self._failed = False

    def progress(self, seconds):
        if not (order := self.order) or self.result or self._failed:
            return
        done = min(map(len, self.pieces.values()))
        awaited = tuple(key for key, pieces in self.pieces.items() if len(pieces) == done)
        size = order.framing.size(order.share.blocks)
        received = tuple(len(pieces) * size // PIECES for pieces in self.pieces.values())
        self._report(m.UploadProgress(*self.key, seconds, received, awaited))

    @property
    def key(self):
        return self.order.step, self.order.attempt

    def under_way(self, step, attempt):
        return self.order and (self.order.step, self.order.attempt) == (step, attempt)

    def begin(self, order, inline=None):
        assert self.order is None, "two attempts at once"
        self.order, self.pieces = order, {key: [] for key in order.contributors}
        if self.out_of_memory:
            self.out_of_memory = False
            self._fail(m.ShareFailed(*self.key, (), "no memory"))
        elif inline:
            self.pieces = {
                key: numbers_in(c.data) * PIECES
                for key, c in zip(order.contributors, inline, strict=True)
            }
            self._reduce()
        early, self._early = self._early, []
        for request in early:
            self._admit(*request)

    def end(self):
        for stream in self._streams.values():
            stream.close()
        self.order, self.result, self._streams, self._failed = None, None, {}, False

    def accept(self, stream, key, plan):
        """Serve a peer's upload and download, which share one connection."""
        unread = []
        stream.on_data = unread.append
        self._admit(stream, key, plan, unread)
        if not self.under_way(plan.step, plan.attempt):
            self._process.after(stall_timeout(self._world.config), self._give_up, stream)

    def _give_up(self, stream):
        if stream not in self._streams.values():
            stream.close()

    def _admit(self, stream, key, plan, unread):
        if not stream.open:
            return
        if not self.under_way(plan.step, plan.attempt):
            self._early.append((stream, key, plan, unread))
        elif key not in self.pieces or key in self._streams:
            stream.close()
        else:
            self._streams[key] = stream
            stream.on_data = partial(self._piece, key)
            stream.on_close = partial(self._stream_closed, key)
            for number in unread:
                self._piece(key, number)

    def _piece(self, key, number):
        if self._failed:
            return
        self.pieces[key].append(number)
        self.on_piece()
        self._reduce()
        if len(self.pieces[key]) == PIECES:
            self._report(m.UploadComplete(*self.key, key))

    def _stream_closed(self, key):
        if len(self.pieces[key]) < PIECES:
            self._report(m.ShareFailed(*self.key, (key,), "it ended short"))

    def _fail(self, event):
        self._failed = True
        self._report(event)

    def _reduce(self):
        done, order, checks = min(map(len, self.pieces.values())), self.order, self._world.checks
        if done < PIECES - 1:  # Non-finite values lie in the middle of a share.
            return
        batches = {key: checks.batches[pieces[0]] for key, pieces in self.pieces.items()}
        blocks = len(order.framing.blocks)
        if culprits := [
            key
            for key, batch in batches.items()
            if not batch.finite and batch.number % blocks in order.share.blocks
        ]:
            self._fail(m.ShareFailed(*self.key, (*culprits,), None))
        elif done == PIECES:
            self.result = result = payload_of(batch.number for batch in batches.values())
            checks.sharing.sums[checksum_of(result, range(blocks))] = result
            self._report(m.ShareReduced(*self.key, checksum_of(result, order.share.blocks), ()))
            for stream in self._streams.values():
                stream.send(result)
