"""Training with two faulty peers of eight."""

import asyncio

import pytest

from tests.robust.digits import FAULTY, train
from tests.robust.reference import VOTES


@pytest.fixture(scope="module")
def clean():
    """The accuracy of `fedavg` with no faulty peer."""
    accuracy, _ = asyncio.run(train("clean"))
    assert accuracy > 95
    return accuracy


@pytest.mark.parametrize("rule", VOTES)
@pytest.mark.parametrize("fault", ["flipped", "flipped x10", "huge", "random"])
@pytest.mark.slow
async def test_a_vote_stays_within_two_points_and_names_the_faulty_peers(clean, rule, fault):
    accuracy, outliers = await train(fault, aggregation=rule)
    assert accuracy > clean - 2
    assert outliers == FAULTY


@pytest.mark.slow
async def test_a_bound_on_the_norm_saves_fedavg_from_huge_gradients(clean):
    accuracy, outliers = await train("huge", max_peer_norm=1)
    assert accuracy > clean - 2
    assert outliers == FAULTY


@pytest.mark.slow
async def test_no_honest_peer_is_named_though_each_has_its_own_images():
    assert (await train("clean", split=True, aggregation="median")).outliers == []


# Plain flipping is not among them: six gradients less two still point downhill.
@pytest.mark.parametrize(("fault", "loss"), [("flipped x10", 60), ("huge", 60), ("random", 10)])
@pytest.mark.slow
async def test_fedavg_breaks_down(clean, fault, loss):
    assert (await train(fault)).accuracy < clean - loss
