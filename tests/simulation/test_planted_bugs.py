"""The simulation notices bugs that are planted in the state machines."""

import re
from dataclasses import replace

import pytest

from gradnet.protocol import messages as m
from gradnet.protocol.absences import Absences
from gradnet.protocol.drift import Drift
from gradnet.protocol.history import History
from gradnet.protocol.lender import Lender
from gradnet.protocol.member import Member
from gradnet.protocol.pace import Pace
from gradnet.protocol.run import Run
from gradnet.protocol.step import Step
from gradnet.protocol.steps import Steps
from gradnet.protocol.succession import Succession
from gradnet.protocol.sync import StateSync
from gradnet.protocol.turnout import Turnout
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


def trust_all_founders(real, drift):
    for seat in drift._roster.having("unverified"):
        seat.sync = "good"


def claim_the_groups_state(real, member):
    return replace(real(member), trusted=True)


def donate_as_of_the_step_before(real, sync, position, *snapshot):
    real(sync, position._replace(step=max(position.step - 1, 0)), *snapshot)


def forget_the_members(real, succession, past, now):
    real(succession, past._replace(run=replace(past.run, members=())), now)


def always_say_included(real, turnout, commit):
    real(turnout, commit)
    return True


def lend_what_others_hold(real, lender, also=None):
    return lender.position.todo if lender.position else ()


def spend_what_the_lost_peer_held(real, lender, name):
    lender._struck[-1] += lender._held.get(name, ())
    real(lender, name)


def hand_in_at_once(real, pace):
    return True


BUGS = [
    (Run, "_contribute", accept_stale_contributions, "nothing stale"),
    (Steps, "remove", drop_a_bystander_with_the_lost_peer, "only its own batch"),
    (Turnout, "handed", always_say_included, "`included` tells the truth"),
    (Step, "expect", do_nothing, "is awaited"),
    (Step, "withdraw", keep_waiting_for_the_departed, "no wait for the departed"),
    (History, "get", replay_the_latest_payload, "one answer"),
    (Member, "receive", ignore_retries, "only its own batch"),
    (Member, "fetch_ended", do_nothing, "the run goes on"),
    (Drift, "compare_founders", trust_all_founders, "one state"),
    (Drift, "compare", do_nothing, "drift is left out"),
    (Member, "hello", claim_the_groups_state, "one state"),
    (StateSync, "donate", donate_as_of_the_step_before, "in order|one state|the run goes on"),
    (StateSync, "broke", do_nothing, "the run goes on"),
    (Absences, "recover", do_nothing, "is awaited|only its own batch"),
    (Absences, "thawed", do_nothing, "is awaited|only its own batch"),
    (Succession, "_overrules", do_nothing, "a healthy peer stays"),
    (Succession, "_missed_first_commit", do_nothing, "is awaited"),
    (Succession, "restore", forget_the_members, "is awaited|only its own batch"),
    (Lender, "_free", lend_what_others_hold, "no sample counts twice"),
    (Lender, "remove", spend_what_the_lost_peer_held, "no sample is lost"),
    (Lender, "_strike", do_nothing, "the run goes on|the run ends|nothing spins"),
    (Pace, "verdict", hand_in_at_once, "target_weight"),
]


@pytest.mark.parametrize(
    ("owner", "method", "bug", "broken_promise"),
    BUGS,
    ids=[f"{owner.__name__}.{method}" for owner, method, *_ in BUGS],
)
def test_a_planted_bug_is_caught_and_its_seed_named(
    monkeypatch, owner, method, bug, broken_promise
):
    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: bug(real, *arguments))
    caught = next((e for e in failures() if re.search(broken_promise, str(e))), None)
    assert caught, "no seed shows the bug"
    assert "python -m tests.simulation --seed" in caught.__notes__[0]
