"""The coordinator's work in a step grows in proportion to the peers, and no faster.

Work is counted in lines of Python that run and in bytes that are sent. Neither depends on the
machine, so the margin can be small enough to show one loop over all peers for each message.
"""

import sys

import pytest

from benchmarks.scripted_crowd import Habits, ScriptedCrowd
from gradnet.protocol import messages as m
from gradnet.protocol.fields import DataSet, Sketch
from tests.protocol.scene import Scene

SIZES = (8, 24, 40)
HABITS = {
    "plain": Habits(),
    "ragged": Habits(ragged=True),
    "overlap": Habits(overlap=True),
    "leases and an average": Habits(leases=True, average=True),
    "progress reports": Habits(long=True),
}


def lines_run(work):
    """Of gradnet's own, so that no finalizer of another test's garbage counts."""
    lines, before = 0, sys.gettrace()

    def trace(frame, *_):
        nonlocal lines
        if not frame.f_globals.get("__name__", "").startswith("gradnet."):
            return None
        lines += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return lines


def steady_crowd(size, stateful=False):
    crowd = ScriptedCrowd(size, lambda work: work() or 0, stateful)
    for _ in range(2):
        crowd.step()
    crowd.meter, crowd.bytes_sent = lines_run, 0
    return crowd


def assert_linear(costs):
    """Each further peer costs no more than the one before."""
    few, more, most = costs
    assert 0 < most - more <= 1.01 * (more - few)


@pytest.mark.parametrize("name", HABITS)
def test_a_step_of_listening_peers(name):
    crowds = list(map(steady_crowd, SIZES))
    for crowd in crowds:
        for _ in range(2):  # With leases each peer first asks, and is then lent ahead.
            crowd.step(HABITS[name])
        assert crowd.reducers > 1
    assert_linear(crowd.cost for crowd in crowds)
    if name != "ragged":  # Each reducer must be sent each peer's new factor.
        assert_linear(crowd.bytes_sent for crowd in crowds)


def test_a_step_while_a_joiner_waits_for_the_state():
    def cost(size):
        crowd = steady_crowd(size, stateful=True)
        crowd.join()
        crowd.step()
        crowd.cost = 0
        crowd.step()
        return crowd.cost

    assert_linear(map(cost, SIZES))


def group(size, **fields):
    Scene("a").hand_in("a")  # It fills the caches, which would count against the first size.
    scene, names = Scene(), [f"peer-{n:02}" for n in range(size)]
    scene.join(*names, **fields)
    return scene, names


@pytest.mark.parametrize("order", [list, reversed])
def test_a_first_step_that_compares_the_founders(order):
    def cost(size):
        scene, names = group(size, stateful=True)
        lines = lines_run(lambda: scene.hand_in(*order(names), sketch=Sketch(1, 1, b"")))
        assert len(scene.last(names[0]).contributors) == size
        return lines

    assert_linear(map(cost, SIZES))


def test_a_step_while_half_of_the_peers_are_away():
    def cost(size):
        scene, names = group(size)
        for name in names:
            scene.say(name, m.LeaseRequest(DataSet(1000, 0), 1))
        scene.hand_in(*names)
        for name in names[::2]:
            scene.say(name, m.Away())
        lines = lines_run(lambda: scene.hand_in(*names[1::2]))
        assert scene.history.latest == 2
        return lines

    assert_linear(map(cost, SIZES))
