"""Runs that go well, recorded as the seeds of the state machines' targets."""

from gradnet.protocol import messages as m
from gradnet.protocol.fields import DataSet
from tests.fuzz.inputs import plain
from tests.protocol.network_scene import NetworkScene
from tests.protocol.test_state import donate, sketch

SETTINGS = [
    {},
    {"aggregation": "median", "gradient_clipping": 1.0, "max_peer_norm": 1.5},
    {"target_weight": 2.0, "timeout": 1},
    {"drift_steps": 1, "retain_steps": 2},
    {"aggregation": "sum", "max_peer_weight": 2.0},
    {"min_peers": 2},
    {"compression": "int8", "aggregation": "trimmed_mean"},
]


class Recording(NetworkScene):
    """The first event numbers the settings. Each other is a verb of `Scene`, and its arguments."""

    def __init__(self, number):
        self.events = [number]
        super().__init__(**SETTINGS[number])

    def connect(self, name):
        self.events.append(["connect", name])
        super().connect(name)

    def say(self, name, message):
        self.events.append(["say", name, plain(message)])
        super().say(name, message)

    def crash(self, name):
        self.events.append(["crash", name])
        super().crash(name)

    def wait(self, seconds):
        self.events.append(["wait", seconds])
        super().wait(seconds)

    def restart(self, journal):
        self.events.append(["restart", journal])
        super().restart(journal)

    def upload(self, *names):
        self.events.append(["reduce"])
        super().upload(*names)


def recordings():
    plays = _small_steps, _small_steps, _leases, _joiner, _rebuilt, _shared_out, _shared_out
    for number, play in enumerate(plays):
        scene = Recording(number)
        play(scene)
        yield scene


def _small_steps(scene):
    scene.join("a", "b", "c", profile=b"profile")
    scene.hand_in("a", "b", "c", scalars={"loss": 0.5}, note=b"note")
    scene.say("b", m.Away())
    scene.hand_in("a", gradient=(2.0,), weight=3.0)
    scene.crash("c")
    scene.say("b", m.CaughtUp(2))
    scene.say("b", m.Heartbeat(9, True))
    scene.leave("a")


def _leases(scene):
    scene.join("a", "b")
    for name in "ab":
        scene.say(name, m.LeaseRequest(DataSet(9, 1), 2))
        scene.say(name, m.Accumulated(1, 1.0, 1))
    scene.hand_in("a", leases=((0, 2),), lease_size=2)
    scene.say("b", m.Release(((2, 4),), failed=True))
    scene.hand_in("b")
    scene.hand_in("a", "b")


def _joiner(scene):
    scene.join("a", "b", stateful=True)
    scene.hand_in("a", "b", sketch=sketch(0.0))
    scene.join("j", stateful=True)
    scene.say("j", m.NeedState())
    scene.hand_in("a", sketch=sketch(0.0))
    scene.say("j", m.TransferBroke(1, "it broke"))
    donate(scene, "a")
    scene.hand_in("b", sketch=sketch(1.0))
    scene.say("j", m.Following(2, 2))
    scene.wait(0.2)


def _rebuilt(scene):
    scene.join("a", "b")
    scene.say("a", m.LeaseRequest(DataSet(9, 1), 2))
    scene.hand_in("a", "b")
    commit = scene.last("a")
    scene.restart(journal=False)
    scene.redial("a", "b", holding=commit, data_set=DataSet(9, 1), leases=((0, 2),))
    scene.hand_in("a", "b")
    scene.say("b", m.LeaseRequest(DataSet(9, 1), 2))


def _shared_out(scene):
    for port, name in enumerate("abr", start=1):
        stated = None if name == "b" else 1e7
        scene.join(
            name, contact=m.Contact(("0.0.0.0", port), stated), dedicated_reducer=name == "r"
        )
    scene.begin("a", "b")
    scene.say("r", m.ShareFailed(1, 9, ("1",), "it broke"))
    scene.say("a", m.Interrupted(1, 9, "it broke", 3))
    scene.reduce()
    scene.download("a", "b")
