"""Drives a real `PeerState` as the node does, over the simulated network."""

from dataclasses import replace
from functools import partial

from gradnet.errors import DisconnectedError, OutOfStepError, ProtocolError
from gradnet.protocol import actions
from gradnet.protocol import messages as m
from gradnet.protocol.peer.state import PeerState
from tests.simulation.batches import PIECES
from tests.simulation.client import Client
from tests.simulation.paths import StreamPool


class Node(Client):
    """The network's side of a peer."""

    def __init__(self, world, hello):
        super().__init__(world, hello.name, world.random.random() < world.topology.listening)
        self.hello = replace(hello, contact=self.site.contact)
        self.member = self.refusal = None
        self.offered = None
        """The last batch that was handed in."""
        self.streams = {}
        """By role, the one connection of each kind."""
        self.paths = StreamPool(world, self)
        self._snapshots = {}

    @property
    def connected(self):
        return not self.dialling and self.member.connected and not self.member.error

    def holds(self, commit):
        """Whether it could hand out that result without a download."""
        ours = self.member._outstanding
        return commit.data is not None or bool(ours and ours.delivery(commit))

    def act(self):
        for action in self.member.actions() if self.member else ():
            match action:
                case actions.Tell(message):
                    self.control.send(message)
                case actions.Exchange(plan):
                    self.paths.exchange(plan)
                case actions.Fetch(steps):
                    self._begin("fetch", self._fetch, steps)
                case actions.UploadState(transfer, payload, joiner) if joiner:
                    self._snapshots[transfer] = (joiner, payload)
                    self.after(
                        self.member.welcome.stall_timeout, self._snapshots.pop, transfer, None
                    )
                case actions.UploadState(transfer, payload):
                    self._upload_state(transfer, payload)
                case actions.DownloadState(snapshot):
                    self._begin("state", self._download_state, snapshot)
                case actions.Reconnect():
                    self.paths, self._snapshots = StreamPool(self.world, self), {}
                    self.redial()

    # The control channel

    def greeting(self):
        return self.member.hello() if self.member else self.hello

    def welcomed(self, welcome):
        if self.member:
            self.member.welcomed(welcome)
        else:
            self.member = PeerState(self.hello, welcome)

    def refused(self, message):
        self.control.end.close()
        self.refusal = ProtocolError(f"{message} is out of turn")
        if isinstance(message, m.Dismissed):
            self.refusal = m.ERRORS[message.code](message.reason)
        if self.member:
            self.member.fail(self.refusal)

    def handle(self, message):
        if not self.member.connected:
            return
        if isinstance(message, m.Probe):
            self.paths.probe(message)
            return
        self.member.receive(message)

    def lost(self, reason):
        self.member.disconnected(reason)

    def pulse(self):
        self.member.heartbeat(self.downloaded)

    # Streams

    def request(self, accept, what):
        link = self.member.welcome.channel_id
        return self.world.network.connect(self, self.world.coordinator, accept, link, what)

    def accept_state(self, end, ticket, transfer):
        joiner, payload = self._snapshots.get(transfer, (0, None))
        if joiner == self.deputy.caller_of(ticket):
            del self._snapshots[transfer]
            self._send_state(end, payload)
        else:
            end.close()

    def _begin(self, role, start, what):
        if before := self.streams.pop(role, None):
            before.close()
        if what:
            self.streams[role] = start(what)

    def trickle(self, stream, item, pause):
        for piece in range(PIECES):
            self.clock.at(self.clock.now + piece * pause, self.run, stream.send, item)

    def _read(self, stream, on_data, on_close):
        """A download that stays silent for `heartbeat_timeout` is given up."""
        count = 0

        def received(item):
            nonlocal count
            count, self.downloaded = count + 1, self.downloaded + 1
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

    def _fetch(self, steps):
        def received(item):
            if isinstance(item, str) or not self.member.fetched(item):
                stream.close()
                self.member.fetch_ended(OutOfStepError("it is gone") if item == "gone" else None)

        def ended():
            if self.streams.get("fetch") is stream and self.control is control and control.end.open:
                self.member.fetch_ended(DisconnectedError("the fetch broke"))

        stream, control = self.request(self.world.coordinator.accept_fetch, steps), self.control
        return self._read(stream, received, partial(self.after, 0.2, ended))

    def _upload_state(self, transfer, payload):
        route = self.world.coordinator.relay.accept_upload
        self._send_state(self.request(route, transfer), payload)

    def _send_state(self, stream, payload):
        self.streams["donation"] = stream
        pause = self.world.random.choice([0.01, 0.05, 0.3])
        self.trickle(stream, payload, pause)
        self.after(PIECES * pause, stream.close)

    def _download_state(self, snapshot):
        pieces = []

        def received(payload):
            pieces.append(payload)
            if len(pieces) == PIECES:
                stream.close()
                self.member.state_transfer.arrived(snapshot, payload)

        if route := snapshot.route:
            request = ("accept_state", route.ticket, snapshot.transfer)
            stream = self.world.topology.dial(self, route, *request)
        else:
            stream = self.request(self.world.coordinator.relay.accept_download, snapshot.transfer)
        return self._read(
            stream, received, partial(self.member.state_transfer.broke, snapshot, "it broke")
        )
