"""A dedicated reducer."""

from gradnet.protocol import messages as m
from tests.simulation.client import Client


class DedicatedReducer(Client):
    phase = "lending its link"

    def __init__(self, world, name):
        super().__init__(world, name, listens=True)
        self.instance = f"spare-{len(world._dedicated)}"

    def act(self):
        pass

    def leave(self):
        self.tell(m.Leave())
        self.exit()

    def greeting(self):
        return m.Hello(self.name, instance=self.instance, contact=self.site.contact, spare=True)

    def welcomed(self, welcome):
        pass

    def refused(self, message):
        self.world.checks.sharing.spare_failed(self, message)
        self.exit()

    def handle(self, message):
        if isinstance(message, m.Dismissed) and message.code == "retry":
            self.redial()
        elif not isinstance(message, m.Heartbeat):
            self.refused(message)

    def lost(self, reason):
        self.redial()

    def pulse(self):
        self.tell(m.Heartbeat())
