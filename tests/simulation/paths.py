"""A peer's connections to reducers: tried for a survey, and used for an attempt."""

from functools import partial

from gradnet.protocol.traffic import COORDINATOR, Finding, Probed
from tests.simulation.batches import assemble


class StreamPool:
    """They last as long as one control channel."""

    def __init__(self, world, node):
        self.probes = 0
        """How many are under way."""
        self.shares = []
        """The streams of the latest attempt."""
        self._world = world
        self._node = node
        self._routes = {}
        self._kept = set()  # The nodes to which a pipe is open, so that no dial can time out.

    def probe(self, probe):
        node, findings = self._node, {}

        def found(finding):
            findings[finding.node] = finding
            if len(findings) == len(probe.routes) and node.paths is self:
                self.probes -= 1
                node.tell(Probed(probe.number, tuple(findings.values())))

        self.probes += 1
        for route in probe.routes:
            self._routes[route.node] = route
            self._kept.discard(route.node)
            self._examine(route, probe, found)

    def exchange(self, plan):
        """Stop the streams of the last attempt, and carry out `plan` if there is one."""
        for stream in self.shares:
            stream.close()
        parts = {}
        self.shares = [self._carry(plan, share, parts) for share in plan.shares] if plan else []

    def _examine(self, route, probe, found):
        def answered():
            pipe.close()
            self._kept.update(() if probe.seconds else [route.node])
            ours, theirs = self._node.site, self._world.topology.at(route).site
            rate = min(ours.rate, theirs.rate / max(1, self._world.size - 1)) * bool(probe.seconds)
            finding = Finding(route.node, None, 0.01, rate)
            self._node.after(probe.seconds, found, finding)

        def failed(reason):
            found(Finding(route.node, reason))

        pipe = self._dial(route, None, probe.limit, failed, answered)

    def _dial(self, route, plan, limit, failed, answered):
        def proved(proof):
            assert proof == route.proof, "only the right node takes a ticket"
            pipe.on_data = None
            answered()

        def expired():
            if pipe.open and pipe.on_data is proved:
                pipe.close()
                failed("it timed out")

        ticket = route.ticket or self._node.member.welcome.channel_id
        pipe = self._world.topology.dial(self._node, route, "accept_pipe", ticket, plan)
        pipe.on_data, pipe.on_close = proved, partial(failed, "it closed")
        if route.node not in self._kept:
            self._node.after(limit, expired)
        self._kept.discard(route.node)
        return pipe

    def _carry(self, plan, share, parts):
        world, node, member = self._world, self._node, self._node.member

        def received(payload):
            stream.close()
            self._kept.add(share.node)
            parts[share] = world.perhaps_damaged(payload)
            if len(parts) == len(plan.shares):
                member.downloaded(plan, *assemble(parts))

        def broke(reason="it closed"):
            member.interrupted(plan, reason, share.node)

        def answered():
            stream.on_data = received

        own = node.deputy.reducer
        if share.node == COORDINATOR:  # Where no pipe gets through, plain requests do.
            stream = node.request(world.coordinator.accept_stream, plan)
        elif own.under_way(plan.step, plan.attempt) and own.order.share.node == share.node:
            stream = world.network.connect(node, node, own.accept, str(share.node), plan)
        elif route := self._routes.get(share.node):
            stream = self._dial(route, plan, member.welcome.heartbeat_timeout, broke, answered)
            node.trickle(stream, node.offered.number, world.network.delay())
            return stream
        else:
            assert node in world.checks.echoing, "a plan names only reducers that were surveyed"
            stream = world.network.connect(node, node, lambda end: end.close())
        stream.on_data, stream.on_close = received, broke
        node.trickle(stream, node.offered.number, world.network.delay())
        return stream
