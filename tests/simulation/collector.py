"""Gathers the shares of a result at the coordinator."""

from functools import partial

from gradnet.protocol import actions
from tests.simulation.batches import assemble


class Collector:
    def __init__(self, world, report):
        self._world = world
        self._report = report
        self._order = None
        self._unclaimed, self._parts, self._streams = {}, {}, []

    def begin(self, order):
        self._order, self._unclaimed = order, dict(order.shares)

    def end(self):
        for stream in self._streams:
            stream.close()
        self._order, self._unclaimed, self._parts, self._streams = None, {}, {}, []

    def take_own(self, payload):
        if payload and (share := self._unclaimed.pop("", None)):
            self._take(share, payload)

    def accept(self, stream, link, key):
        def received(payload):
            stream.send("thanks")
            stream.close()
            self._take(share, self._world.perhaps_damaged(payload))

        order = self._order
        wanted = order and (order.step, order.attempt) == key
        if not (wanted and (share := self._unclaimed.pop(link, None))):
            stream.close()
            return
        self._streams.append(stream)
        stream.on_data = received
        broke = actions.Collecting(*key, share.node, failure="it ended short")
        stream.on_close = partial(self._report, broke)

    def _take(self, share, payload):
        self._parts[share] = payload
        key = self._order.step, self._order.attempt
        self._report(actions.Collecting(*key, share.node, done=True))
        if len(self._parts) == len(self._order.shares):
            checksum, whole = assemble(self._parts)
            self._report(actions.Collected(*key, checksum), whole)
