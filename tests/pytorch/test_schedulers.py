from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from gradnet import ConfigError
from tests.pytorch.counting import SAMPLES, Counter
from tests.pytorch.support import Learner, assert_same, sgd, train, train_until_in

LONG = 100_000
warm_up = partial(schedulers.LinearLR, start_factor=0.1, total_iters=LONG)
decay = partial(schedulers.ExponentialLR, gamma=0.9)
one_cycle = partial(schedulers.OneCycleLR, max_lr=0.1, total_steps=LONG, pct_start=5 / LONG)

SCHEDULES = {
    "exponential": decay,
    "multi_step": partial(schedulers.MultiStepLR, milestones=[2, 5, 8]),
    "lambda": partial(schedulers.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
    "one_cycle": one_cycle,
    "sequential": lambda o: schedulers.SequentialLR(o, [warm_up(o), decay(o)], [4]),
    "chained": lambda o: schedulers.ChainedScheduler([warm_up(o), decay(o)]),
}


def assert_on_schedule(schedule, steps, *learners, inner=sgd):
    plain = Learner(inner=inner, schedule=schedule).train(steps)
    assert_same(plain, *learners)
    for learner in learners:
        assert learner.scheduler.get_last_lr() == plain.scheduler.get_last_lr()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("stepped", [True, False], ids=["stepped", "left_alone"])
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_a_tracked_scheduler_follows_through_an_absence_and_a_join(
    team, learner, caplog, schedule, stepped
):
    options = {"inner": sgd, "schedule": schedule, "stepped": stepped}
    hub, b, c = team("bc", **options)
    train([b, c], 2)
    with b.optimizer.away():
        c.train(6).stop()
    a = learner(hub, "a", seed=1, **options)  # First by name, so its rate is the one that counts.
    assert_on_schedule(schedule, train_until_in(a, b), a, b)
    assert "learning rate" not in caplog.text


def test_a_scheduler_moves_a_learning_rate_that_is_a_tensor(team, learner):
    def inner(parameters):
        return torch.optim.AdamW(parameters, lr=torch.tensor(0.01), fused=True)

    hub, b = team("b", inner=inner, schedule=decay)
    b.train(3)
    a = learner(hub, "a", inner=inner, schedule=decay)
    assert_on_schedule(decay, train_until_in(a, b), a, b, inner=inner)


@pytest.mark.parametrize("tracked", [True, False], ids=["tracked", "untracked"])
def test_a_peer_that_is_left_out_while_the_rate_moves_stays_equal(team, caplog, tracked):
    options = {"inner": sgd, "schedule": one_cycle, "tracked": tracked, "own_data": True}
    hub, a, b = team("ab", {"timeout": 0.2}, **options)
    train_until_in(b, a)
    steps = a.global_step + 5
    b.backward()
    a.train(steps)
    b.optimizer.step(weight=8)
    b.optimizer.zero_grad()
    train_until_in(b, a)
    assert hub.stats()["failed_steps"] >= 1
    assert_same(a, b)
    assert ("optimizer.track(scheduler=" in caplog.text) != tracked


@pytest.mark.parametrize("schedule", [warm_up, one_cycle], ids=["linear", "one_cycle"])
def test_a_scheduler_that_is_made_after_the_state_arrived_gets_its_part(team, learner, schedule):
    hub, b = team("b", inner=sgd, schedule=schedule)
    b.train(3)
    a = learner(hub, "a", inner=sgd)

    def first_step():
        del a.step
        a.step()
        a.scheduler = schedule(a.optimizer)
        a.optimizer.track(scheduler=a.scheduler)

    a.step = first_step
    assert_on_schedule(schedule, train_until_in(a, b), a, b)


def test_a_scheduler_of_the_wrapped_optimizer_can_be_tracked(team):
    made = []

    def inner(parameters):
        made.append(decay(sgd(parameters)))
        return made[0].optimizer

    _, a = team("a", inner=inner, schedule=lambda _: made[0])
    assert_on_schedule(decay, 4, a.train(4))


@pytest.mark.parametrize(
    ("stride", "first", "found_in_step"), [(2, 2, 2), (10, 10, 10), (2, 1, 5), (10, 1, 4)]
)
def test_a_tracked_scheduler_that_is_stepped_less_often_is_refused(
    team, stride, first, found_in_step
):
    _, a = team("a", schedule=decay, stepped=False)
    numbers = []

    def loop():
        for number in range(1, 30):
            numbers.append(number)
            a.step()
            if number % stride == first % stride:
                a.scheduler.step()

    with pytest.raises(ConfigError, match="Write its schedule in steps"):
        loop()
    assert numbers[-1] == found_in_step


@pytest.mark.parametrize("every", [1, 4], ids=["micro_batch", "step"])
def test_a_tracked_scheduler_may_be_stepped_after_each_micro_batch_or_each_step(team, every):
    _, a = team("a", inner=sgd, schedule=decay, stepped=False, accumulation_steps=4)
    for number in range(1, 17):
        a.step()
        if number % every == 0:
            a.scheduler.step()
    assert_on_schedule(decay, 4, a)


def test_a_scheduler_that_is_tracked_late_is_not_taken_for_one_in_epochs(team):
    _, a = team("a")
    scheduler = decay(a.train(4).optimizer)
    a.optimizer.track(late=scheduler)
    a.step()
    scheduler.step()
    assert scheduler.last_epoch == 5


def test_a_schedule_may_read_the_epoch(coordinator, stopped_later):
    a = stopped_later(Counter(coordinator(aggregation="sum").url, "a", size=50))
    a.optimizer.track(rate=schedulers.LambdaLR(a.optimizer, lambda _: 0.5**a.optimizer.epoch))
    assert a.train(3).counts.tolist() == [1.75] * SAMPLES


def test_other_tracked_objects_reach_a_joiner_and_a_plateau_scheduler_is_not_stepped(team, learner):
    options = {"schedule": schedulers.ReduceLROnPlateau, "stepped": False}
    hub, a = team("a", **options)
    a.train(2).scheduler.step(0.25)
    b = learner(hub, "b", **options)
    train_until_in(b, a)
    assert (b.scheduler.best, b.scheduler.last_epoch) == (0.25, 1)
