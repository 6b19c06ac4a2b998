from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from gradnet import ConfigError
from gradnet.torch import DiLoCo
from tests.pytorch.counting import SAMPLES, Counter
from tests.pytorch.support import Learner, assert_same, batch, each, sgd, train, train_until_in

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
    b.scheduler.step()
    train_until_in(b, a)
    assert hub.stats()["failed_steps"] >= 1
    assert_same(a, b)
    assert a.scheduler.state_dict() == b.scheduler.state_dict()
    assert "learning rate" not in caplog.text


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


def test_a_scheduler_that_is_made_in_mid_run_counts_from_there(team):
    _, a = team("a")
    scheduler = decay(a.train(4).optimizer)
    a.optimizer.track(late=scheduler)
    a.step()
    scheduler.step()
    assert scheduler.last_epoch == 1


def test_a_tracked_scheduler_that_is_stepped_more_often_than_the_optimizer_is_refused(team):
    _, a = team("a", schedule=decay)
    for _ in range(3):
        a.step()
        a.scheduler.step()
    with pytest.raises(ConfigError, match="more often than optimizer"):
        a.step()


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


def around_each_step(learner, before=None, after=None):
    """Adds to the learner's loop. Both functions are given the learner."""
    step = learner.step

    def longer():
        if before:
            before(learner)
        step()
        if after:
            after(learner)

    learner.step = longer
    return learner


def pass_on_the_run(team, learner, loop, **options):
    """The run goes to a peer that was away, and then to a joiner. Each must equal plain PyTorch."""
    hub, a, b = team("ab", inner=sgd, **options)
    train([loop(a), loop(b)], 2)
    with b.optimizer.away():
        a.train(7).stop()
    c = loop(learner(hub, "c", inner=sgd, seed=1, **options))
    steps = train_until_in(c, b.train(9)) + 7
    b.stop()
    assert_same(c.train(steps), loop(Learner(inner=sgd, **options)).train(steps))


def set_rate(learner, rate):
    learner.optimizer.param_groups[0]["lr"] = rate


@pytest.mark.parametrize("name", ["exponential", "sequential"])
def test_an_untracked_scheduler_that_moves_with_each_step_keeps_its_place(team, learner, name):
    pass_on_the_run(team, learner, lambda same: same, schedule=SCHEDULES[name], tracked=False)


IN_EPOCHS = {
    "schedule": partial(schedulers.StepLR, step_size=2, gamma=0.5),
    "tracked": False,
    "stepped": False,
}


def test_an_untracked_scheduler_in_epochs_reaches_a_joiner_and_stays_the_scripts(team, learner):
    def at_an_epochs_start(learner):
        while learner.scheduler.last_epoch < learner.global_step // 5:
            learner.scheduler.step()

    loop = partial(around_each_step, before=at_an_epochs_start)
    pass_on_the_run(team, learner, loop, **IN_EPOCHS)


@pytest.mark.parametrize(
    "schedule",
    [
        IN_EPOCHS["schedule"],
        partial(schedulers.ExponentialLR, gamma=0.5),
        partial(schedulers.LambdaLR, lr_lambda=lambda epoch: 0.5**epoch),
    ],
    ids=["steps", "exponential", "closed_form"],
)
@pytest.mark.parametrize("back_at", [7, 28])
def test_epochs_that_the_script_makes_up_for_one_by_one_count_once(team, schedule, back_at):
    def once_if_behind(learner):
        if learner.scheduler.last_epoch < learner.global_step // 5:
            learner.scheduler.step()

    options = IN_EPOCHS | {"inner": sgd, "schedule": schedule}
    learners = *team("ab", **options)[1:], Learner(**options)
    a, b, plain = (around_each_step(each, after=once_if_behind) for each in learners)
    train([a, b], 2)
    with b.optimizer.away():
        a.train(back_at)
    steps = train_until_in(b, a) * 3 // 2  # By then b has made up for all epochs.
    train([a, b], steps)
    a.stop()
    assert_same(b.train(steps + 20), plain.train(steps + 20))
    assert b.scheduler.last_epoch == plain.scheduler.last_epoch


def test_a_loop_that_counts_its_own_epochs_keeps_its_pace_after_an_absence(team):
    def every_tenth_call(learner):
        if learner._calls % 10 == 0:
            learner.scheduler.step()

    options = IN_EPOCHS | {"inner": sgd, "schedule": partial(schedulers.ExponentialLR, gamma=0.5)}
    learners = *team("ab", **options)[1:], Learner(**options)
    a, b, plain = (around_each_step(each, after=every_tenth_call) for each in learners)
    train([a, b], 3)
    with b.optimizer.away():
        a.train(23).stop()
    assert_same(b.train(45), plain.train(45))


def test_an_untracked_scheduler_does_not_count_the_call_that_fetched_the_weights(
    coordinator, learner
):
    hub, options = coordinator(start_peers=2), {"inner": sgd, "schedule": decay, "tracked": False}
    a, b = learner(hub, "a", **options), learner(hub, "b", seed=1, **options)
    train([a, b], 3)
    a.stop()
    assert_on_schedule(decay, 6, b.train(6))


@pytest.mark.parametrize(
    "by_hand",
    [
        lambda learner: set_rate(learner, 0.1 / (1 + learner.global_step)),
        lambda learner: set_rate(learner, (0.1, 0.01)[learner.global_step % 3 == 0]),
        lambda learner: learner.global_step == 4 and set_rate(learner, 0.01),
    ],
    ids=["falling", "repeating", "once"],
)
def test_a_rate_that_is_set_by_hand_needs_no_tracking(team, learner, caplog, by_hand):
    pass_on_the_run(team, learner, partial(around_each_step, before=by_hand))
    assert "learning rate" not in caplog.text


@pytest.mark.parametrize("senior_stops_at", [4, 20], ids=["would_lead", "lasting"])
def test_a_rate_from_another_place_in_the_schedule_is_refused(team, senior_stops_at):
    def work(peer):
        offset = {"a": 50, "b": 1}[peer.name]
        around_each_step(peer, lambda _: set_rate(peer, 0.1 / (offset + peer.global_step)))
        if peer is a:
            return a.train(senior_stops_at).stop()
        with peer.optimizer, pytest.raises(ConfigError, match=r"from optimizer\.global_step"):
            peer.train(20)
        return peer.global_step

    _, a, b = team("ab")
    assert each([a, b], work)[1] == {4: 5, 20: 11}[senior_stops_at]


def step_by_argument(learner):
    learner.scheduler.step(learner.global_step / 4)


RESTARTS = {"schedule": partial(schedulers.CosineAnnealingWarmRestarts, T_0=3), "stepped": False}


def test_the_argument_of_step_is_obeyed(team, learner):
    pass_on_the_run(team, learner, partial(around_each_step, before=step_by_argument), **RESTARTS)


def test_a_schedule_that_goes_by_its_argument_resumes(team, tmp_path):
    first, second, plain = (
        around_each_step(each, after=step_by_argument)
        for each in (team("a", **RESTARTS)[1], team("a", **RESTARTS)[1], Learner(**RESTARTS))
    )
    first.train(5).save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    assert_same(second.train(8), plain.train(8))


def test_a_loop_may_leave_out_the_schedulers_step_after_overflows(team):
    _, a = team("a", schedule=decay, stepped=False)
    for overflows in (True, True, True, False, True, True, False, False):
        a.step(batch() * (torch.inf if overflows else 1))
        if not overflows:
            a.scheduler.step()
    assert a.scheduler.last_epoch == 8


class Proxy:
    """Holds a scheduler, as the result of `accelerator.prepare` does."""

    def __init__(self, scheduler):
        self.scheduler = scheduler

    def __getattr__(self, name):
        return getattr(self.scheduler, name)


@pytest.mark.parametrize("stepped", [True, False], ids=["stepped", "left_alone"])
def test_a_scheduler_behind_a_proxy_follows(team, stepped):
    _, a = team("a", inner=sgd, schedule=lambda o: Proxy(decay(o)), stepped=stepped)
    assert_on_schedule(decay, 4, a.train(4))


def test_the_parts_of_a_scheduler_may_be_tracked_too(team):
    schedule = SCHEDULES["sequential"]
    _, a = team("a", inner=sgd, schedule=schedule, tracked=False)
    first, second = a.scheduler._schedulers
    a.optimizer.track(first=first, whole=a.scheduler, second=second, again=a.scheduler)
    assert_on_schedule(schedule, 7, a.train(7))


def test_a_scheduler_that_is_ahead_of_the_run_goes_on_from_there(team):
    plain = Learner(inner=sgd, schedule=decay).train(5)
    _, a = team("a", inner=sgd, schedule=decay)
    a.optimizer.load_state_dict(plain.optimizer.state_dict())
    a.scheduler.load_state_dict(plain.scheduler.state_dict())
    assert a.train(3).scheduler.get_last_lr() == plain.train(8).scheduler.get_last_lr()


PLATEAU = {"schedule": partial(schedulers.ReduceLROnPlateau, patience=1), "stepped": False}


def test_a_plateau_scheduler_makes_up_for_the_evaluations_that_it_missed(team, learner):
    def evaluate(learner):
        if learner.global_step in (1, 3, 4, 5, 8):
            learner.scheduler.step(1.0)

    pass_on_the_run(team, learner, partial(around_each_step, after=evaluate), **PLATEAU)


@pytest.mark.parametrize("wrapper", [{}, {"wrap": DiLoCo, "local_steps": 1}], ids=["step", "round"])
def test_a_plateau_scheduler_that_is_fed_each_peers_own_metric_is_refused(team, wrapper):
    _, a, b = team("ab", **PLATEAU, **wrapper)
    train([a, b], 1)
    a.scheduler.step(1.0)
    b.scheduler.step(1.2)
    with pytest.raises(ConfigError, match=r"scheduler.step\(optimizer.average\("):
        train([a, b], 2)
