"""Control messages: into the decoder, the coordinator's state machine and a peer's."""

import contextlib
from collections import defaultdict

import msgpack
import numpy as np
from pydantic_core import to_json

from gradnet.errors import GradnetError, ProtocolError
from gradnet.peer.result import make_result
from gradnet.protocol import actions
from gradnet.protocol import messages as m
from gradnet.protocol.messages import ToReducer
from gradnet.protocol.peer.state import PeerState
from gradnet.protocol.wire import Decoder, Encoder
from tests.fuzz.inputs import SMALL, items_in, message_in, plain
from tests.fuzz.transcripts import SETTINGS, recordings
from tests.protocol.scene import Scene, layout_of
from tests.protocol.test_wire import MESSAGES


def decoder_seeds():
    return [Encoder().encode(message) for message in MESSAGES]


def decoder(data):
    """What is accepted is encoded and accepted again, the same. A refusal is plain text."""
    try:
        message = Decoder(SMALL).decode(data)
    except ProtocolError as error:
        refusal = str(error)
    else:
        refusal, encoded = "", Encoder().encode(message)
        assert Encoder().encode(Decoder(SMALL).decode(encoded)) == encoded
    assert refusal.isprintable()


class _Checked(Scene):
    """Whatever one peer has said, the others can read what they are sent."""

    def __init__(self, **settings):
        self._wires = defaultdict(lambda: (Encoder(), Decoder()))
        super().__init__(**settings)

    @property
    def members(self):
        """Those that send heartbeats. A changed `Hello` names one that never does."""
        return super().members & self.channels.keys()

    def play(self, event):
        match event:
            case ["connect", str(name)]:
                self.connect(name)
            case ["say", str(name), raw] if name in self.channels:
                try:
                    message = message_in(raw, self.config.limits)
                except ProtocolError as error:
                    self.state.malformed(self.channels[name], str(error))
                    self.act()
                else:
                    self.say(name, message)
            case ["crash", str(name)] if name in self.channels:
                self.crash(name)
            case ["wait", float(seconds)] if seconds >= 0:
                self.wait(min(seconds, 6))
            case ["restart", bool(journal)]:
                self.restart(journal)
            case ["reduce"] if self.order and not self.order.rule.measured:
                self.reduce()

    def _do(self, action):
        super()._do(action)
        match action:
            case actions.Send(channel_id, message) if channel_id != actions.OWN_REDUCER:
                encoder, reader = self._wires[channel_id]
                reader.decode(encoder.encode(message))
            case actions.Log(_, text):
                assert text.isprintable()


def coordinator_state_seeds():
    return [msgpack.packb(scene.events) for scene in recordings()]


def coordinator_state(data):
    number, *events = items_in(data) or [None]
    if not isinstance(number, int):
        return
    scene = _Checked(**SETTINGS[number % len(SETTINGS)], max_gradient_bytes="64MiB")
    for event in events[:60]:
        scene.play(event)
    to_json((scene.stats, scene.peers, scene.monitor.recent(5, scene.now)))


def peer_state_seeds():
    heard = (messages for scene in recordings() for messages in scene.sent.values())
    welcome = m.Welcome("run", "channel", 0, "", 0, 1.0, 5.0)
    talks = [*heard, *([welcome, message] for message in MESSAGES)]
    return [msgpack.packb([plain(message) for message in talk]) for talk in talks]


def peer_state(data):
    """The caller hands in, takes results and loads states. All that it may get is our errors."""
    with contextlib.suppress(GradnetError), np.errstate(all="ignore"):
        peer = None
        for raw in items_in(data)[:60]:
            message = message_in(raw, SMALL._replace(max_gradient_bytes=2**25))
            if isinstance(message, m.Welcome) and not (peer and peer.connected):
                if peer:
                    peer.welcomed(message)
                peer = peer or PeerState(m.Hello("a", stateful=True), message)
            elif peer and peer.connected and not isinstance(message, ToReducer | m.Probe):
                peer.receive(message)
            if peer:
                _call(peer)


def _call(peer):
    if snapshot := peer.state_transfer.snapshot:
        peer.state_transfer.arrived(snapshot, b"state")
        peer.state_transfer.begin_loading()
        peer.loaded()
    peer.state_transfer.donate(peer.state_transfer.donations, peer.position, b"state", 5, 0)
    peer.state_transfer.ask()
    while taken := peer.take():
        make_result(*taken, None)
    _ = peer.wants_sketch(), peer.should_hand_in, peer.position.epoch
    peer.contribute(1.0, layout_of(w=(1,)), bytes(4), {})
    for action in peer.actions():
        if isinstance(action, actions.Log):
            assert action.text.isprintable()
    Encoder().encode(peer.hello())
