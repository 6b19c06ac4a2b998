"""What gradnet's own trainers use beyond the public calls: phases, resyncs and saved residuals."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradnet
from gradnet.peer.arguments import check_aggregate, check_connect
from gradnet.peer.inner import InnerPeer, phase_of
from gradnet.peer.options import peer_config
from tests.support.group import INLINE, full, noise
from tests.support.waiting import until


class Box:
    def __init__(self):
        self.value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.fixture
def inner(stopped_later):
    with contextlib.ExitStack() as stack:
        yield lambda hub, name, **options: stack.enter_context(
            InnerPeer(check_connect(peer_config(hub.url, name=name), **options))
        )


def hand_in(peer, gradients, weight=1, **fields):
    return peer.hand_in(check_aggregate(gradients, weight, None, (), 60)._replace(**fields))


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def test_a_result_tells_its_phase_also_when_fetched_or_read_from_the_journal(
    coordinator, inner, size, tmp_path
):
    hub = coordinator(state_dir=tmp_path)
    z, a = inner(hub, "z"), inner(hub, "a")
    senior, junior = together(
        lambda: hand_in(z, {"d": full(size, 1)}, phase="d"),
        lambda: hand_in(a, [full(size + 1, 2)], phase="g"),
    )
    assert (phase_of(junior), senior.included, junior.included) == ("d", True, False)
    np.testing.assert_array_equal(junior.gradients["d"], 1)
    with a.away():
        hand_in(z, [full(size + 1, 2)], phase="g")
        assert hand_in(z, None, 0, phase="d").skipped
    z.close(), a.close(), hub.stop()

    hub = coordinator(state_dir=tmp_path)
    assert inner(hub, "z", from_step=4).joined_after == 3
    assert [phase_of(result) for result in inner(hub, "late").missed()] == ["d", "g", "d"]


def trained_pair(coordinator, inner):
    hub, boxes = coordinator(drift_steps=None), (Box(), Box())
    a, b = (inner(hub, name, state=box) for name, box in zip("ab", boxes, strict=True))
    together(lambda: hand_in(a, 1.0), lambda: hand_in(b, 2.0))
    boxes[1].value = 7
    return a, b, boxes[1]


@pytest.mark.parametrize("way", ["compare", "resync"])
def test_a_state_is_replaced_when_the_caller_asks(coordinator, inner, way):
    a, b, box = trained_pair(coordinator, inner)
    if way == "resync":
        b.resync()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(hand_in, b, 2.0, compare=way == "compare")
        until(lambda: waiting.done() or not hand_in(a, 1.0, compare=way == "compare"))
    assert (waiting.result().resynced, phase_of(waiting.result()), box.value) == (True, None, 0)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_resync_without_another_state_is_an_error(coordinator, inner, steps):
    peer = inner(coordinator(), "a", state=Box())
    for _ in range(steps):
        hand_in(peer, 1.0)
    peer.resync()
    with pytest.raises(gradnet.OutOfStepError, match="no peer that holds the run's state"):
        hand_in(peer, 1.0)


def alternate(peer, steps, phases="dg"):
    """The phase "d" is always clipped hard, and "g" never."""
    results = []
    for step in steps:
        if (phase := "dg"[step % 2]) in phases:
            gradients = {"d": None, "g": None, phase: noise((INLINE, 3), step)}
            bound = 1.0 if phase == "d" else np.inf
            results += [hand_in(peer, gradients, phase=phase, clip_norm=bound).gradients[phase]]
        else:  # A result's rounding depends on the step's number.
            hand_in(peer, None, 0)
    return results


def test_each_phase_has_the_error_feedback_that_it_would_have_alone(coordinator, inner):
    both, only_d, only_g = (
        alternate(inner(coordinator(compression="topk:0.01"), "a"), range(8), phases)
        for phases in ("dg", "d", "g")
    )
    np.testing.assert_array_equal(both[::2], only_d)
    np.testing.assert_array_equal(both[1::2], only_g)


def test_a_run_that_is_resumed_with_its_residuals_equals_the_unbroken_run(coordinator, inner):
    def train(peers, steps):
        calls = [lambda p=p, n=n: alternate(p, [s + 100 * n for s in steps]) for n, p in peers]
        return together(*calls)[0]

    def start(step):
        hub = coordinator(compression="topk:0.01")
        return list(enumerate(inner(hub, name, from_step=step) for name in "abc"))

    old, new = start(1), start(5)
    train(old, range(4))
    for (_, before), (_, after) in zip(old, new, strict=True):
        after.load_residual(saved := before.residual())
        assert (saved["d"].shape, after.residual().keys()) == ((INLINE, 3), saved.keys())
    np.testing.assert_array_equal(train(new, range(4, 8)), train(old, range(4, 8)))

    exact = inner(coordinator(), "a")
    exact.load_residual(saved)
    assert exact.residual() == {}
