"""Other tensors are `None` in each step, and nothing that retains steps keeps a layout for each."""

import gc

import numpy as np
import pytest

import gradnet
from gradnet.tensors.layout import Span
from tests.support.waiting import until

TENSORS, STEPS = 200, 60
CACHED = 32
"""So many whole layouts may be in caches, however long the run."""


def gradients(step):
    missing = {step, step + 70}
    return {f"w{n}": None if n in missing else np.full(2, n, np.float32) for n in range(TENSORS)}


def whole_layouts():
    """How many this process holds, going by the spans that make up most of a layout's memory."""
    gc.collect()
    return sum(type(each) is Span for each in gc.get_objects()) / TENSORS


def assert_right(result):
    np.testing.assert_equal(result.gradients, gradients(result.step))


@pytest.mark.parametrize("compression", ["none", "fp16"])
def test_the_coordinator_keeps_every_step_and_few_layouts(coordinator, tmp_path, compression):
    before = whole_layouts()
    hub = coordinator(state_dir=tmp_path, compression=compression)
    with gradnet.connect(hub.url, name="a") as peer:
        for step in range(1, STEPS + 1):
            assert_right(peer.aggregate(gradients(step)))
        assert whole_layouts() - before < CACHED
        with gradnet.connect(hub.url) as late:
            assert len([assert_right(result) for result in late.missed()]) == STEPS
        assert whole_layouts() - before < CACHED
    hub.stop()

    hub = coordinator(state_dir=tmp_path)
    assert whole_layouts() - before < CACHED
    for step in (1, 2, STEPS):
        present = {name: array for name, array in gradients(step).items() if array is not None}
        norms = {name: np.linalg.norm(array) for name, array in present.items()}
        assert hub.get(f"/steps/{step}")["layer_norms"] == pytest.approx(norms)


def test_a_peer_that_is_away_keeps_every_result_and_few_layouts(coordinator):
    before, hub = whole_layouts(), coordinator()
    with gradnet.connect(hub.url) as peer, gradnet.connect(hub.url) as absent:
        with absent.away():
            for step in range(1, STEPS + 1):
                peer.aggregate(gradients(step))
            until(lambda: absent._calls.node.state.results.held.step == STEPS)
            assert whole_layouts() - before < CACHED
        assert len([assert_right(result) for result in absent.missed()]) == STEPS
