"""The simulation notices bugs that are planted in the state machines."""

import re
from dataclasses import replace

import pytest

from gradnet.protocol import messages as m
from gradnet.protocol.history import History
from gradnet.protocol.member import Member
from gradnet.protocol.run import Run
from gradnet.protocol.step import Step
from gradnet.protocol.steps import Steps
from tests.simulation.test_promises import SEEDS
from tests.simulation.world import World


def failures():
    for seed in SEEDS:
        try:
            World(seed).run()
        except AssertionError as error:
            yield error


# Each stands in for a method, and is given the real one first.


def do_nothing(real, *arguments):
    pass


def accept_stale_contributions(real, run, seat, contribution, now):
    history = run.steps.history
    real(run, seat, replace(contribution, step=history.latest + 1, previous=history.digest), now)


def drop_a_bystander_with_the_lost_peer(real, steps, name, reason):
    real(steps, name, reason)
    if (step := steps.open) and not step.attempt and len(step.contributions) > 1:
        step.withdraw(min(step.contributions), None)


def keep_waiting_for_the_departed(real, step, name, committed):
    real(step, name, committed)
    step.pending.add(name)


def replay_the_latest_payload(real, history, step):
    delivery = real(history, step)
    return delivery and delivery._replace(payload=real(history, history.latest).payload)


def ignore_retries(real, member, message):
    if not (isinstance(message, m.Plan) and message.attempt > 1):
        real(member, message)


@pytest.mark.parametrize(
    ("owner", "method", "bug", "broken_promise"),
    [
        (Run, "_contribute", accept_stale_contributions, "nothing stale"),
        (Steps, "remove", drop_a_bystander_with_the_lost_peer, "only its own batch"),
        (Steps, "joined", do_nothing, "`included` tells the truth"),
        (Step, "expect", do_nothing, "is awaited"),
        (Step, "withdraw", keep_waiting_for_the_departed, "no wait for the departed"),
        (History, "get", replay_the_latest_payload, "one answer"),
        (Member, "receive", ignore_retries, "only its own batch"),
        (Member, "fetch_ended", do_nothing, "the run goes on"),
    ],
)
def test_a_planted_bug_is_caught_and_its_seed_named(
    monkeypatch, owner, method, bug, broken_promise
):
    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: bug(real, *arguments))
    caught = next((e for e in failures() if re.search(broken_promise, str(e))), None)
    assert caught, "no seed shows the bug"
    assert "SIMULATION_SEEDS=" in caught.__notes__[0]
