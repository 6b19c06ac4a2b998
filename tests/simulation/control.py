"""Messages on a control channel: encoded as on the wire in some worlds, and now and then twice."""

from gradnet.protocol import messages as m
from gradnet.protocol.wire import Decoder, Encoder


class Control:
    def __init__(self, world, end, peer, on_message, on_close):
        self.end = end
        self._world = world
        self._peer = peer
        self._encode = Encoder().encode if world.encoded else lambda message: message
        decode = Decoder().decode
        end.on_data = (lambda data: on_message(decode(data))) if world.encoded else on_message
        end.on_close = on_close

    def send(self, message):
        world, peer, process = self._world, self._peer, self.end.process
        if type(message) is not m.Heartbeat:
            world.clock.note(peer.name + (" >" if process is peer else " <"), message)
        self._write(message)
        if peer.echo_until > world.clock.now and world.random.random() < 0.5:
            world.checks.seen["twice", type(message).__name__] += 1
            if world.random.random() < 0.5:
                self._repeat(message)
            else:
                process.after(world.random.uniform(0, 0.3), self._repeat, message)

    def _repeat(self, message):
        self._peer.hinder(0.2)
        if type(message) is not m.Heartbeat:
            self._world.clock.note(f"{self._peer.name} AGAIN", message)
        self._write(message)

    def _write(self, message):
        self.end.send(self._encode(message))
