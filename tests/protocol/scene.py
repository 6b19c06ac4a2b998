"""The coordinator's state machine on a fake clock, with verbs for writing transcripts."""

import itertools
from collections import defaultdict
from dataclasses import replace

import numpy as np

from gradnet.monitor import status
from gradnet.protocol import actions, events
from gradnet.protocol import messages as m
from gradnet.protocol.coordinator.state import CoordinatorState
from gradnet.reducer.summation import reduce_inline
from gradnet.settings.models import CoordinatorConfig
from gradnet.tensors.layout import Layout, TensorSpec
from gradnet.tensors.packing import Packed
from tests.simulation.journal import Journal


def layout_of(**shapes):
    """Float32 tensors by name. A shape of `None` is a gradient that the peer lacks."""
    return Layout(
        TensorSpec((name,), "d", None if shape is None else "float32", shape or ())
        for name, shape in shapes.items()
    )


LARGE = layout_of(w=(m.INLINE_BYTES,))


class Scene:
    """Small gradients are really summed. For large ones the test plays the reducer."""

    def __init__(self, *names, **settings):
        self.now = 0.0
        self.config = CoordinatorConfig(**settings)
        self.journal = Journal(self.config.retain_steps)
        self._run_ids = (f"run-{number}" for number in itertools.count(1))
        self.machine = CoordinatorState(
            self.config, self._run_ids.__next__, self.now, None, "coordinator"
        )
        self.hellos = {}
        self.links = {}
        """The newest link of each name."""
        self.sent = defaultdict(list)
        self.closed = set()
        self.log = []
        self.order = None
        """The streamed attempt under way."""
        self._link_ids = itertools.count()
        self.join(*names)

    # What peers do

    def connect(self, name):
        self.links[name] = f"link-{next(self._link_ids)}"
        self.machine.connected(self.links[name], "127.0.0.1", self.now)
        self.act()

    def join(self, *names, **fields):
        for name in names:
            self.connect(name)
            self.hellos[name] = m.Hello(name, instance=self.links[name], **fields)
            self.say(name, self.hellos[name])

    def redial(self, *names, holding=None, **fields):
        """Return as a member of the first run, `holding` its last commit, or none."""
        known = {"position": holding.position, "commit": holding, "bound": True} if holding else {}
        for name in names:
            self.connect(name)
            self.say(name, replace(self.hellos[name], run_id="run-1", **known | fields))

    def say(self, name, message):
        self.machine.receive(self.links[name], message, self.now)
        self.act()

    def hand_in(self, *names, gradient=(1.0,), **fields):
        """Contribute a small gradient to the next step. `fields` replace those of the message."""
        packed, _ = Packed.from_tree({"w": np.array(gradient, np.float32)})
        data = packed.read(packed.layout, 0, packed.layout.nbytes)
        history = self.machine.run.steps.history
        usual = {"step": history.latest + 1, "previous": history.digest, "weight": 1.0}
        for name in names:
            self.say(name, m.Contribute(**usual | {"layout": packed.layout, "data": data} | fields))

    def hand_in_large(self, *names):
        self.hand_in(*names, layout=LARGE, data=None)

    def steps(self, count, *names):
        for _ in range(count):
            self.hand_in(*names)

    def leave(self, *names):
        for name in names:
            self.say(name, m.Leave())

    def crash(self, name):
        self.closed.add(self.links[name])
        self.machine.disconnected(self.links[name], self.now)
        self.act()

    def download(self, *names):
        downloaded = m.Downloaded(self.order.step, self.order.attempt, 7)
        for name in names:
            self.say(name, downloaded)

    # What the reducer and the clock do

    def restart(self, journal=True):
        """Kill the coordinator, and start another."""
        self.closed.update(self.links.values())
        past = self.journal.read() if journal else None
        self.machine = CoordinatorState(
            self.config, self._run_ids.__next__, self.now, past, "coordinator"
        )

    def report(self, event, order=None):
        self.machine.report(order or self.order, event, self.now)
        self.act()

    def upload(self, *names):
        for name in names:
            self.report(events.Uploaded(name))

    def reduce(self):
        """Let all uploads of the attempt end."""
        self.upload(*self.order.contributions)
        self.report(events.Reduced(b"result", 7, ()))

    def finish(self):
        """Let the attempt run to its commit."""
        self.reduce()
        self.download(*self.order.contributions)

    def wait(self, seconds, *, silent=(), starved=()):
        """Let time pass in ticks of 0.1 s, with heartbeats from all members but the `silent`."""
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            for name in self.members - set(silent):
                self.machine.receive(self.links[name], m.Heartbeat(), self.now)
            self.machine.tick(self.now, set(starved))
            self.act()

    def act(self):
        while batch := self.machine.actions(self.now):
            for action in batch:
                self._do(action)

    # What can be seen

    @property
    def members(self):
        return set(self.machine.run.roster.members)

    @property
    def stats(self):
        return status.stats_of(self.machine.run, 0, self.now, self.machine.joiners(self.now))

    def record(self, step):
        return status.record_of(self.machine.run, step, self.now)

    def statuses(self, step):
        return {name: peer.status for name, peer in self.record(step).peers.items()}

    def got(self, name, kind):
        """The messages of one kind that were sent to `name`."""
        return [message for message in self.sent[self.links[name]] if isinstance(message, kind)]

    def last(self, name, kind=m.Commit):
        return self.got(name, kind)[-1]

    def results(self, name):
        """The contributors of each commit that `name` was sent, as in `["ab", "a"]`."""
        return ["".join(commit.contributors) for commit in self.got(name, m.Commit)]

    def dismissal(self, name):
        """Why the coordinator closed the link of `name`."""
        assert self.links[name] in self.closed
        (dismissed,) = self.got(name, m.Dismissed)
        return dismissed

    def logged(self, words):
        return [line for line in self.log if words in line.text]

    def _do(self, action):
        match action:
            case actions.Send(link, message):
                assert link not in self.closed, f"{message} goes to a closed link"
                self.sent[link].append(message)
            case actions.Close(link):
                self.closed.add(link)
            case actions.Reduce(inline=True):
                self.machine.report(action, reduce_inline(action), self.now)
            case actions.Reduce():
                self.order = action
            case actions.EndAttempt():
                self.order = None
            case actions.RecordRun() | actions.RecordStep():
                self.journal.records.append(action)
            case actions.Log():
                self.log.append(action)
