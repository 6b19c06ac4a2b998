"""A scene whose peers may listen, on a network that answers probes."""

from collections import defaultdict

from gradnet.protocol import actions
from gradnet.protocol import messages as m
from gradnet.protocol.fields import COORDINATOR, Contact, Finding
from tests.protocol.scene import Scene, layout_of

RATE = 1e7
"""Of each link, in bytes a second, unless a test gives another."""
GRADIENT = layout_of(w=(2**23,))


class NetworkScene(Scene):
    """Each node has a machine of its own. The `listening` and `outbound` ones are peers.

    With `automatic`, the listening peers have the default of `listen`.
    """

    def __init__(
        self,
        listening="",
        outbound="",
        reducers=(),
        stated=None,
        machines=None,
        automatic=False,
        blocked=(),
        **settings,
    ):
        self.rates = defaultdict(lambda: RATE)
        self.round_trip = 0.001
        self.round_trips = {}
        """To the nodes, by name, that have another."""
        machines = machines or {}
        self.blocked = set(blocked)
        """(caller, callee)"""
        self.mute = set()
        """They answer no probe."""
        self.plan = self.collection = None
        self._stated = stated or {}
        self._probes = []
        super().__init__(**settings)
        for name in (*listening, *reducers):
            contact = Contact(
                ("192.0.2.1", 1), self._stated.get(name), None, machines.get(name, name), automatic
            )
            self.join(name, contact=contact, dedicated_reducer=name in reducers)
        for name in outbound:
            self.join(
                name, contact=Contact(None, self._stated.get(name), None, machines.get(name, name))
            )

    @property
    def members(self):
        """Dedicated reducers send heartbeats too."""
        return {node.name for node in self.state.run.planner.routes.by_channel.values()}

    @property
    def fractions(self):
        """By name, how much of the attempt under way each node reduces."""
        blocks = self.plan.shares[-1].stop
        return {self._name_of(share.node): len(share.blocks) / blocks for share in self.plan.shares}

    def begin(self, *names):
        """Hand in, and let any probes run their course."""
        self.hand_in(*names, layout=GRADIENT, data=None)
        self.answer_probes()

    def answer_probes(self):
        while self._probes:
            probes, self._probes = self._probes, []
            self.now += max(probe.seconds for _, probe in probes)
            self.wait(0.1)
            for name, probe in probes:
                echoing = len(probes) if probe.seconds else 0
                findings = (self._find(name, route, echoing) for route in probe.routes)
                self.say(name, m.Probed(probe.number, tuple(findings)))

    def reduce(self):
        plan = self.plan
        for name in self.fractions:
            if name == "coordinator":
                super().reduce()
            else:
                self.say(name, m.ShareReduced(plan.step, plan.attempt, 7, ()))

    def download(self, *names, damaged=False):
        checksum = 7 * len(self.plan.shares) + damaged
        for name in names:
            self.say(name, m.Downloaded(self.plan.step, self.plan.attempt, checksum))

    def collect(self, damaged=False):
        order = self.collection
        for share in order.shares.values():
            self.report(actions.Collecting(order.step, order.attempt, share.node, done=True))
        checksum = 7 * len(order.shares) + damaged
        self.report(actions.Collected(order.step, order.attempt, checksum), b"result")

    def run_step(self, *names, seconds=0.0):
        """Returns the fractions."""
        self.begin(*names)
        fractions = self.fractions
        self.wait(seconds)
        self.reduce()
        self.download(*names)
        return fractions

    def interrupt(self, caller, reducer):
        (node,) = (s.node for s in self.plan.shares if self._name_of(s.node) == reducer)
        self.say(caller, m.Interrupted(self.plan.step, self.plan.attempt, "it broke", node))

    def _name_of(self, number):
        listeners = self.state.run.planner.routes.listeners
        return "coordinator" if number == COORDINATOR else listeners[number].name

    def _find(self, caller, route, callers):
        callee = self._name_of(route.node)
        if callers:
            return Finding(route.node, rate=min(self.rates[caller], self.rates[callee] / callers))
        dials = {"direct": (caller, callee), "reversed": (callee, caller), "relayed": None}
        for way in route.ways:
            if dials[way] not in self.blocked:
                round_trip = self.round_trips.get(callee, self.round_trip)
                return Finding(route.node, None, round_trip, way=way, obstacle="refused")
        return Finding(route.node, "refused")

    def _do(self, action):
        super()._do(action)
        match action:
            case actions.Send(channel_id, m.Probe() as probe):
                (name,) = (name for name in self.channels if self.channels[name] == channel_id)
                self._probes += [] if name in self.mute else [(name, probe)]
            case actions.Send(_, m.Plan() as plan):
                self.plan = plan
            case actions.Collect():
                self.collection = action
            case actions.Send(_, m.Unassign()):
                self.plan = self.collection = None
