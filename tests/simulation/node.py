"""Drives a real `Member` as the node does, over the simulated network."""

import math
import zlib
from functools import partial

from gradnet.errors import DisconnectedError, OutOfStepError, ProtocolError
from gradnet.protocol import actions
from gradnet.protocol import messages as m
from gradnet.protocol.member import Member
from gradnet.protocol.traffic import Finding, Probed
from tests.simulation.batches import PIECES
from tests.simulation.control import Control
from tests.simulation.network import Process


class Node(Process):
    """The network's side of a peer."""

    def __init__(self, world, hello):
        super().__init__(world.clock, hello.name)
        self.world = world
        self.hello = hello
        self.member = self.control = self.refusal = None
        self.offered = None
        """The last batch that was handed in."""
        self.streams = {}
        """By role, the one connection of each kind."""
        self.echo_until = 0.0
        """Until then, messages from and to it may come twice."""
        self._silent_beats = self._downloaded = 0
        self._dialling = False
        self.after(0, self._dial)

    def act(self):
        for action in self.member.actions() if self.member else ():
            match action:
                case actions.Tell(message):
                    self.control.send(message)
                case actions.Transfer(plan):
                    self._begin("step", self._exchange, plan)
                case actions.Fetch(steps):
                    self._begin("fetch", self._fetch, steps)
                case actions.UploadState(transfer, payload):
                    self._upload_state(transfer, payload)
                case actions.DownloadState(snapshot):
                    self._begin("state", self._download_state, snapshot)
                case actions.Reconnect():
                    self._redial()

    # The control channel

    def _dial(self):
        end = self._connect(self.world.coordinator.accept_control, self)
        self.control = Control(self.world, end, self, self._receive, self._closed)
        self._dialling, self._silent_beats = True, 0
        self.after(0.001, self.control.send, self.member.hello() if self.member else self.hello)
        self._beat(self.control)

    def _redial(self):
        for end in list(self.connections.values()):
            end.close()
        self.after(self.world.random.uniform(0.02, 0.25), self._dial)

    def _closed(self):
        if self._dialling:
            self._redial()
        else:
            self.member.disconnected("the connection closed")

    def _receive(self, message):
        self._silent_beats = 0
        if not self._dialling:
            if self.member.linked and isinstance(message, m.Probe):
                findings = tuple(Finding(route.node, local=True) for route in message.routes)
                self.control.send(Probed(message.number, findings))
            elif self.member.linked:
                self.member.receive(message)
            return
        match message:
            case m.Welcome():
                self._dialling = False
                if self.member:
                    self.member.welcomed(message)
                else:
                    self.member = Member(self.hello, message)
            case m.Parked():
                pass
            case m.Dismissed("stopped" | "retry"):
                self._redial()
            case m.Dismissed(code, reason):
                self._refused(m.ERRORS[code](reason))
            case _:
                self._refused(ProtocolError(f"{message} is out of turn"))

    def _refused(self, error):
        self.control.end.close()
        self.refusal = error
        if self.member:
            self.member.fail(error)

    def _beat(self, control):
        if not control.end.open:
            return
        config = self.world.config
        interval = min(config.timeout, config.heartbeat_timeout) / 5
        self.after(interval, self._beat, control)
        self._silent_beats = 0 if self._downloaded else self._silent_beats + 1
        if self._silent_beats > math.ceil(config.heartbeat_timeout / interval) + 1:
            self._closed()
        elif not self._dialling:
            self.member.heartbeat(self._downloaded)
        self._downloaded = 0

    # Streams

    def _connect(self, route, *request):
        return self.world.network.connect(self, self.world.coordinator, route, *request)

    def _request(self, route, what):
        return self._connect(route, self.member.welcome.link, what)

    def _begin(self, role, start, what):
        if before := self.streams.pop(role, None):
            before.close()
        if what:
            self.streams[role] = start(what)

    def _trickle(self, stream, item, pause):
        for piece in range(PIECES):
            self.clock.at(self.clock.now + piece * pause, self.run, stream.send, item)

    def _read(self, stream, on_data, on_close):
        """A download that stays silent for `heartbeat_timeout` is given up."""
        count = 0

        def received(item):
            nonlocal count
            count, self._downloaded = count + 1, self._downloaded + 1
            on_data(item)

        def watch(count_before):
            if stream.open and count == count_before:
                stream.close()
                on_close()
            elif stream.open:
                self.after(self.world.config.heartbeat_timeout, watch, count)

        stream.on_data, stream.on_close = received, on_close
        watch(None)
        return stream

    def _exchange(self, plan):
        def downloaded(payload):
            stream.close()
            self.member.downloaded(plan, zlib.crc32(payload), payload)

        stream = self._request(self.world.coordinator.accept_stream, plan)
        stream.on_data = downloaded
        stream.on_close = partial(self.member.interrupted, plan, "the stream closed")
        self._trickle(stream, self.offered.number, self.world.network.delay())
        return stream

    def _fetch(self, steps):
        def received(item):
            if isinstance(item, str) or not self.member.fetched(item):
                stream.close()
                self.member.fetch_ended(OutOfStepError("it is gone") if item == "gone" else None)

        def ended():
            if self.streams.get("fetch") is stream and self.control is control and control.end.open:
                self.member.fetch_ended(DisconnectedError("the fetch broke"))

        stream, control = self._request(self.world.coordinator.accept_fetch, steps), self.control
        return self._read(stream, received, partial(self.after, 0.2, ended))

    def _upload_state(self, transfer, payload):
        route = self.world.coordinator.relay.accept_upload
        stream = self.streams["donation"] = self._request(route, transfer)
        pause = self.world.random.choice([0.01, 0.05, 0.3])
        self._trickle(stream, payload, pause)
        self.after(PIECES * pause, stream.close)

    def _download_state(self, snapshot):
        pieces = []

        def received(payload):
            pieces.append(payload)
            if len(pieces) == PIECES:
                stream.close()
                self.member.sync.arrived(snapshot, payload)

        stream = self._request(self.world.coordinator.relay.accept_download, snapshot.transfer)
        return self._read(stream, received, partial(self.member.sync.broke, snapshot, "it broke"))
