"""Generated training loops equal one process or are refused, and planted bugs don't pass."""

import dataclasses

import pytest

from gradnet import ConfigError
from gradnet.torch.backward import BackwardWatch, Edit
from gradnet.torch.scaling import Scaling
from gradnet.torch.session import Session
from tests.differential.compare import EQUAL, compare
from tests.differential.group import run_on_gradnet
from tests.differential.habits import CURES, Event, Habits, generate

SEEDS = range(30)

REFUSED = {
    "local clip": Habits(clipping="local"),
    "synchronize before unscale": Habits(clipping="norm after synchronize", scaler="plain"),
    "seldom stepped scheduler": Habits(scheduling="tracked, seldom"),
    "turns after synchronize": Habits(
        optimizer="two", turns="by global_step", clipping="norm after synchronize"
    ),
    "turns with accumulation_steps": Habits(
        optimizer="two", turns="by global_step", accumulation="accumulation_steps"
    ),
}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_loop_equals_one_process_or_is_refused(seed):
    habits = generate(seed)
    assert compare(habits) in (habits.refusals or [EQUAL])


def test_a_loop_with_that_habit_overlaps():
    (group,) = run_on_gradnet(Habits(overlap=True))
    assert any(record["overlapped"] for record in group.records)


def test_those_seeds_vary_every_habit():
    for field in dataclasses.fields(Habits):
        assert len({getattr(generate(seed), field.name) for seed in SEEDS}) > 1, field.name


@pytest.mark.parametrize("cause", CURES)
def test_a_refusal_names_its_cure(cause):
    assert compare(REFUSED[cause]) == cause


def test_gradients_that_stay_scaled_are_caught(monkeypatch):
    monkeypatch.setattr(Scaling, "unscaled", lambda _, gradients, members: gradients)
    with pytest.raises(AssertionError, match="differs from one process"):
        compare(Habits(optimizer="adam", scaler="plain"))


def test_a_joiner_without_the_momentum_is_caught(monkeypatch):
    monkeypatch.setattr("gradnet.torch.replica.load_slots", lambda optimizer, slots: None)
    with pytest.raises(AssertionError, match="differs from one process"):
        compare(Habits(join=Event("a", 2)))


def test_a_peer_that_is_left_out_of_one_step_is_caught(monkeypatch):
    def forgetful(session, weight, *more):
        lost = (session.peer.name, session.peer.step) == ("b", 5)
        add_work(session, 0.0 if lost else weight, *more)

    add_work = Session.add_work
    monkeypatch.setattr(Session, "add_work", forgetful)
    with pytest.raises(AssertionError, match="step 6 has weights"):
        compare(Habits())


@pytest.mark.parametrize(
    ("edit", "habits", "error", "text"),
    [
        (Edit.NONE, REFUSED["local clip"], AssertionError, "trained to the end"),
        (Edit.CHANGED, Habits(), ConfigError, "changes .grad"),
    ],
    ids=["missing", "needless"],
)
def test_a_wrong_refusal_is_caught(monkeypatch, edit, habits, error, text):
    monkeypatch.setattr(BackwardWatch, "take_edit", lambda *_: edit)
    with pytest.raises(error, match=text):
        compare(habits)
