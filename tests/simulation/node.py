"""Drives a real `Member` as the node does, over the simulated network."""

import math
import zlib
from functools import partial

from gradnet.errors import DisconnectedError, OutOfStepError
from gradnet.protocol import actions
from gradnet.protocol import messages as m
from gradnet.protocol.member import Member
from gradnet.protocol.wire import Decoder, Encoder
from tests.simulation.batches import PIECES
from tests.simulation.network import Process


class Node(Process):
    """The network's side of a peer. `Peer` adds the caller."""

    def __init__(self, world, name, from_step):
        super().__init__(world.clock, name)
        self.world = world
        self.welcome = self.member = None
        self.offered = None
        """The last batch that was handed in."""
        self.stream = self.fetch = None
        self._encoder, self._decoder = Encoder(), Decoder()
        self._silent_beats = 0
        self.control = self._connect(world.coordinator.accept_control)
        self.control.on_data = self._receive
        self.control.on_close = partial(self._fail, DisconnectedError("lost the coordinator"))
        self._tell(m.Hello(name, from_step))

    def joined(self):
        raise NotImplementedError

    def quit(self, error):
        raise NotImplementedError

    def act(self):
        for action in self.member.actions() if self.member else ():
            match action:
                case actions.Tell(message):
                    self._tell(message)
                case actions.Transfer(plan):
                    if self.stream:
                        self.stream.close()
                    self.stream = self._exchange(plan) if plan else None
                case actions.Fetch(first, last):
                    self._start_fetch(first, last)

    def _connect(self, route, *request):
        return self.world.network.connect(self, self.world.coordinator, route, *request)

    def _tell(self, message):
        if not isinstance(message, m.Heartbeat):
            self.clock.note(self.name, message)
        self.control.send(self._encoder.encode(message))

    def _fail(self, error):
        if self.member:
            self.member.fail(error)
        else:
            self.quit(error)

    def _receive(self, data):
        message, self._silent_beats = self._decoder.decode(data), 0
        if self.member:
            self.member.receive(message)
        elif isinstance(message, m.Welcome):
            self.welcome, self.member = message, Member(self.name, message)
            self.after(message.heartbeat_interval, self._beat)
            self.joined()
        else:
            self.quit(m.ERRORS[message.code](message.reason))

    def _beat(self):
        interval = self.welcome.heartbeat_interval
        self._silent_beats += 1
        if self._silent_beats > math.ceil(self.welcome.heartbeat_timeout / interval):
            self._fail(DisconnectedError("the coordinator was silent"))
        elif not self.member.error:
            self._tell(m.Heartbeat())
            self.after(interval, self._beat)

    def _exchange(self, plan):
        def downloaded(payload):
            stream.close()
            self.member.downloaded(plan, zlib.crc32(payload), payload)

        stream = self._connect(self.world.coordinator.accept_stream, self.welcome.link, plan)
        stream.on_data = downloaded
        stream.on_close = partial(self.member.interrupted, plan, "the stream closed")
        for piece in range(PIECES):
            self.after(piece * self.world.network.delay(), stream.send, self.offered.number)
        return stream

    def _start_fetch(self, first, last):
        def received(item):
            if item in ("end", "gone") or not self.member.fetched(item):
                fetch.close()
                self.member.fetch_ended(OutOfStepError("it is gone") if item == "gone" else None)

        route = self.world.coordinator.accept_fetch
        fetch = self.fetch = self._connect(route, self.welcome.link, first, last)
        fetch.on_data = received
        fetch.on_close = partial(self.member.fetch_ended, DisconnectedError("the fetch broke"))
