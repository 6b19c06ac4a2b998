"""Runs a loop on gradnet: a coordinator, a thread for each peer, and what befalls the peers."""

import contextlib
import threading
from concurrent.futures import wait
from unittest import mock

from tests.differential.habits import EVALUATION_INTERVAL, JOINER, STEPS
from tests.differential.script import Script
from tests.pytorch.support import background
from tests.support.hosted import Hosted
from tests.support.relay import Relay
from tests.support.waiting import WAIT_SECONDS

_NEVER = 100 * WAIT_SECONDS  # A loop that has to wait for one of gradnet's timeouts has hung.
_WITH_INLINE_LIMIT = ("protocol.messages", "peer.calls", "torch.overlap")


class _Died(Exception):
    pass


class Group:
    """One coordinator's part of a run: from step `first` to step `last`."""

    def __init__(self, habits, first, last, checkpoint=None):
        self.first, self.last = first, last
        self.scripts = {}
        self.ends = {}
        """Each peer's last step, and its snapshot there."""
        self.errors = {}
        self.records = []
        """What the coordinator gives for `/steps`."""
        self.checkpoint = checkpoint
        self._habits = habits
        events = {"join": habits.join, "absence": habits.absence, "death": habits.death}
        self._events = {k: e for k, e in events.items() if e and first <= e.step < last}
        self._running = {}  # Each founder's step, from its first one until its loop ends.
        self._progress = threading.Condition()
        self._futures = {}

    def run(self):
        timeouts = dict.fromkeys(["timeout", "heartbeat_timeout", "catch_up_timeout"], _NEVER)
        with contextlib.ExitStack() as stack:
            for module in _WITH_INLINE_LIMIT if self._habits.overlap else ():
                stack.enter_context(mock.patch(f"gradnet.{module}.INLINE_BYTES", 0))
            stack.enter_context(mock.patch("gradnet.torch.overlap.COMPUTING_FRACTION", 1e9))
            self._hub = Hosted(start_peers=len(self._habits.founders), **timeouts)
            stack.callback(self._hub.stop)
            self._found(stack)
            for name in self._habits.founders:
                self._futures[name] = background(self._live, self.scripts[name])
            self._wait()
            self._wait()  # A founder may have started the joiner meanwhile.
            self.errors = {n: e for n, f in self._futures.items() if (e := f.exception())}
            self.records = [record for record in self._hub.get("/steps") if record["committed"]]
        return self

    def _found(self, stack):
        habits, death = self._habits, self._events.get("death")
        for number, name in enumerate(habits.founders):
            url = self._hub.url
            if death and (death.peer, death.how) == (name, "cut off"):
                self._relay = Relay(url, upgrades=True)
                stack.callback(self._relay.stop)
                url = self._relay.url
            seed = self.first + (0 if habits.same_start else number)
            self.scripts[name] = script = Script(habits, url, name, seed, self.first)
            if self.checkpoint and (habits.resume.how == "all load" or habits.resume.peer == name):
                script.load(self.checkpoint)

    def _wait(self):
        if wait(list(self._futures.values()), WAIT_SECONDS).not_done:
            steps = {name: s.step for name, s in self.scripts.items() if name not in self.ends}
            raise AssertionError(f"these peers hang, at these steps: {steps}")

    def _live(self, script):
        name, resume = script.name, self._habits.resume
        try:
            with contextlib.suppress(_Died), script.optimizer:
                while script.step < self.last:
                    script.train()
                    self._meet_events(script)
                self._end(script)
                if resume and (resume.peer, resume.step) == (name, self.last):
                    self.checkpoint = script.save()
                self._report(name, None)  # Closing waits for a peer that is away.
        finally:
            self._report(name, None)

    def _meet_events(self, script):
        self._report(script.name, script.step)
        if self._is_due("join", script):
            joiner = Script(self._habits, self._hub.url, JOINER, seed=99, first_step=self.first)
            self.scripts[JOINER] = joiner
            self._futures[JOINER] = background(self._live, joiner)
        if self._is_due("absence", script):
            self._stay_away(script)
        if death := self._is_due("death", script):
            self._end(script)
            if death.how == "cut off":
                self._relay.unplug()
            raise _Died

    def _is_due(self, kind, script):
        event = self._events.get(kind)
        due = event and event.peer == script.name and script.step >= event.step
        return self._events.pop(kind) if due else None

    def _stay_away(self, script):
        """For three steps, or until the others stop for an average, which awaits this peer."""
        goal = script.step + 3
        if "average" in self._habits.evaluation:
            goal = min(goal, (script.step // EVALUATION_INTERVAL + 1) * EVALUATION_INTERVAL) - 1

        def others_are_there():
            return all(s >= goal for name, s in self._running.items() if name != script.name)

        with script.optimizer.away(), self._progress:
            self._progress.wait_for(others_are_there)
        self._report(script.name, script.step)
        script.evaluate()

    def _report(self, name, step):
        with self._progress:
            if step is None:
                self._running.pop(name, None)
            elif name != JOINER and step > self.first:  # Before, it may need another's state.
                self._running[name] = step
            self._progress.notify_all()

    def _end(self, script):
        script.parts.prepare(script.step)
        self.ends[script.name] = script.step, script.parts.snapshot()


def run_on_gradnet(habits):
    """One `Group`, or two if the loop is saved and resumed."""
    first = Group(habits, 0, habits.resume.step if habits.resume else STEPS).run()
    if not habits.resume or first.errors:
        return [first]
    saved_at, _ = first.ends[habits.resume.peer]
    return [first, Group(habits, saved_at, STEPS, first.checkpoint).run()]
