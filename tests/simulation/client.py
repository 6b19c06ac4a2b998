"""What peers and dedicated reducers have in common: a control channel, and a reducer."""

import math

from gradnet.protocol import messages as m
from gradnet.protocol.traffic import ToReducer
from tests.simulation.control import Control
from tests.simulation.deputy import RemoteReducer
from tests.simulation.network import Process


class Client(Process):
    """A subclass has `greeting`, `welcomed`, `refused`, `handle`, `lost` and `pulse`."""

    def __init__(self, world, name, listens):
        super().__init__(world.clock, name)
        self.world = world
        self.site = world.topology.place(self, listens)
        self.deputy = RemoteReducer(world, self)
        self.accept_pipe = self.deputy.accept_pipe
        self.control = None
        self.dialling = True
        self.downloaded = 0
        self.echo_until = 0.0
        """Until then, messages from and to it may come twice."""
        self.hindered_until = -1.0
        """When the last fault that hit it ended. Until then little is promised to it."""
        self._silent_beats = 0
        self.after(0, self._dial)

    def __repr__(self):
        return self.name

    @property
    def connected(self):
        return not self.dialling

    def hinder(self, seconds=0.0):
        self.hindered_until = max(self.hindered_until, self.clock.now + seconds)

    def tell(self, message):
        if self.connected:
            self.control.send(message)

    def accept_state(self, end, ticket, transfer):
        end.close()

    def redial(self):
        self.dialling = True
        self.deputy.use(None)
        for end in list(self.connections.values()):
            end.close()
        self.after(self.world.random.uniform(0.02, 0.25), self._dial)

    def _dial(self):
        coordinator = self.world.coordinator
        end = self.world.network.connect(self, coordinator, coordinator.accept_control, self)
        self.control = Control(self.world, end, self, self._receive, self._closed)
        self._silent_beats = 0
        self.after(0.001, self.control.send, self.greeting())
        self._beat(self.control)

    def _closed(self):
        self.redial() if self.dialling else self.lost("the connection closed")

    def _receive(self, message):
        self._silent_beats = 0
        if self.connected and isinstance(message, ToReducer):
            self.deputy.receive(message)
        elif not self.dialling:
            self.handle(message)
        elif isinstance(message, m.Welcome):
            self.dialling = False
            self.deputy.use(message)
            self.welcomed(message)
        elif isinstance(message, m.Dismissed) and message.code in ("stopped", "retry"):
            self.redial()
        elif not isinstance(message, m.JoinPending):
            self.refused(message)

    def _beat(self, control):
        if not control.end.open:
            return
        config = self.world.config
        interval = min(config.timeout, config.heartbeat_timeout) / 5
        self.after(interval, self._beat, control)
        self._silent_beats = 0 if self.downloaded else self._silent_beats + 1
        if self._silent_beats > math.ceil(config.heartbeat_timeout / interval) + 1:
            self._closed()
        elif not self.dialling:
            self.pulse()
        self.downloaded = 0
