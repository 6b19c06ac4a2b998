"""The share of the time in which peers compute, and the advice on it, by a fake clock."""

import pytest

from gradnet.protocol.fields import Pace, Streaming
from tests.protocol.scene import Scene, layout_of

VALUES = 2**20
BYTES_PER_VALUE = {"none": 4, "int8": 1.02, "int4": 0.53}


def run(batch, megabits, round_trip=0.0, compression="none", streaming=None, late=0.0):
    """The stats of two peers whose batches take so long, and of which one is `late` by seconds."""
    scene = Scene("a", "b", compression=compression, timeout=1e6, heartbeat_timeout=1e6)
    local_steps, fragments, overlap = streaming or (1, 1, 0)
    batches, values = local_steps // fragments, VALUES // fragments
    network = 3 * round_trip + 8e-6 * values * BYTES_PER_VALUE[compression] / megabits
    computing = batches * batch
    waited = max(0.0, round_trip + network - overlap * batch)
    for _ in range(9):
        own = computing + waited - round_trip - network
        scene.now += own + round_trip
        for name, more in ("a", 0.0), ("b", late):
            scene.now += more
            pace = Pace(computing + waited + late, computing + more, batches, streaming)
            fields = {"layout": layout_of(w=(values,)), "data": None, "pace": pace}
            scene.hand_in(name, compute_seconds=own + more, **fields)
        while not scene.order:  # Once, the step waits for probes of the links.
            scene.wait(0.1)
        scene.now += network
        scene.finish()
    return scene.stats


def followed(tuning):
    keywords = tuning.local_steps, tuning.fragments, tuning.overlap
    streaming = {"streaming": Streaming(*keywords)} if tuning.local_steps else {}
    return {"compression": tuning.compression, **streaming}


@pytest.mark.parametrize("batch", [0.003, 0.1, 1, 3])
@pytest.mark.parametrize(("megabits", "round_trip"), [(5, 0.04), (50, 0.1), (50, 0)])
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"compression": "int8"},
        {"streaming": Streaming(4, 1, 0)},
        {"streaming": Streaming(8, 8, 1)},
    ],
    ids=["defaults", "int8", "diloco", "streaming"],
)
def test_under_the_advised_settings_peers_compute_over_nine_tenths_of_the_time(
    batch, megabits, round_trip, given
):
    stats = run(batch, megabits, round_trip, **given)
    if stats.compute_share < 0.9:
        stats = run(batch, megabits, round_trip, **given | followed(stats.tuning))
    assert stats.compute_share >= 0.9
    assert stats.tuning is None


@pytest.mark.parametrize(
    ("megabits", "text"),
    [
        (150, "Give the coordinator --compression int8."),
        (100, "Give the coordinator --compression int4."),
        (
            10,
            "In PyTorch, use DiLoCo with local_steps=4, fragments=4, overlap=1, and give the "
            "coordinator --compression int4.",
        ),
    ],
)
def test_the_mildest_cure_is_advised(megabits, text):
    stats = run(1.2, megabits)
    assert stats.compute_share == pytest.approx(1.2 / (1.2 + 32e-6 * VALUES / megabits))
    assert stats.tuning.text == text


def test_no_codec_is_advised_where_round_trips_take_the_time():
    tuning = run(0.1, 100_000, round_trip=0.1).tuning
    assert (tuning.compression, tuning.overlap) == ("none", 7)


def test_waiting_for_a_slow_peer_brings_no_advice_on_the_network():
    stats = run(0.1, 10_000, late=1.0)
    assert stats.compute_share == pytest.approx(0.54, abs=0.01)
    assert stats.tuning is None


def test_nothing_is_said_before_peers_have_been_timed():
    scene = Scene("a", "b")
    scene.steps(5, "a", "b")
    assert (scene.stats.compute_share, scene.stats.tuning) == (None, None)
