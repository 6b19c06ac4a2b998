"""The faults that generated loops have found, each in its smallest loop."""

from functools import partial

import pytest
from torch.optim.lr_scheduler import LambdaLR

from tests.differential.compare import EQUAL, compare
from tests.differential.habits import Event, Habits
from tests.pytorch.support import Learner, assert_same, background, sgd
from tests.support.waiting import WAIT_SECONDS

untracked = partial(Habits, scheduling="untracked", schedule="lambda")


def test_an_untracked_scheduler_that_is_saved_right_after_away_has_caught_up():
    assert compare(untracked(absence=Event("b", 3), resume=Event("b", 6, "all load"))) == EQUAL


def test_untracked_schedulers_catch_up_also_if_their_optimizers_take_turns():
    habits = untracked(optimizer="two", turns="in the loop's order", absence=Event("b", 2))
    assert compare(habits) == EQUAL


def test_an_untracked_scheduler_in_epochs_does_not_count_the_call_that_fetched_a_checkpoint():
    habits = Habits(scheduling="untracked, seldom", resume=Event("b", 6, "one loads"))
    assert compare(habits) == EQUAL


def test_an_untracked_scheduler_keeps_its_place_on_the_joiner_to_which_a_run_is_left(team, learner):
    schedule = partial(LambdaLR, lr_lambda=lambda step: 1 / (1 + step))
    options = {"inner": sgd, "schedule": schedule, "tracked": False}
    hub, a = team("a", **options)
    a.train(3)
    b = learner(hub, "b", seed=1, **options)
    leaving = background(a.stop)
    assert_same(b.train(8), Learner(**options).train(8))
    leaving.result(WAIT_SECONDS)


@pytest.mark.parametrize(
    "gap",
    [
        {"scaler": "plain", "overflow": Event("everyone", 6)},
        {"absence": Event("b", 4), "death": Event("a", 6, "closes")},
    ],
    ids=["skipped", "missed"],
)
def test_a_loop_that_keeps_gradients_as_zeros_still_has_them_after_a_gap(gap):
    """So a frozen layer goes on moving by its momentum, as it does in one process."""
    assert compare(Habits(zeroing="to zeros", frozen=range(3, 12), **gap)) == EQUAL
