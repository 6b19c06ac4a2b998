"""The simulation notices bugs that are planted in the state machines."""

import re
from dataclasses import replace
from functools import partial

import pytest
from gradnet.protocol.coordinator.reconnect_grace import ReconnectGrace

from gradnet.protocol import messages as m
from gradnet.protocol.coordinator.attempt import Attempt
from gradnet.protocol.coordinator.attempts import Attempts
from gradnet.protocol.coordinator.drift import Drift
from gradnet.protocol.coordinator.leases import CoordinatorLeases
from gradnet.protocol.coordinator.run_selector import RunSelector
from gradnet.protocol.coordinator.runs import Run
from gradnet.protocol.coordinator.state_transfer import CoordinatorStateTransfer
from gradnet.protocol.coordinator.step import Step
from gradnet.protocol.coordinator.steps import Steps
from gradnet.protocol.history import History
from gradnet.protocol.peer.contributions import Participation
from gradnet.protocol.peer.state import PeerState
from gradnet.protocol.peer.state_transfer import PeerStateTransfer
from gradnet.protocol.peer.target_weight import PeerTargetWeight
from gradnet.protocol.planning.routes import Routes
from tests.simulation.world import World


def failures(seeds):
    for seed in seeds:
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
        step.withdraw(min(step.contributions), steps._layouts)


def keep_waiting_for_the_departed(real, step, name, layouts):
    real(step, name, layouts)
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


def forget_the_members(real, run_selector, past, now):
    real(run_selector, past._replace(run=replace(past.run, members=())), now)


def always_say_included(real, participation, commit):
    real(participation, commit)
    return True


def lend_what_others_hold(real, lender, also=None):
    return lender.position.todo if lender.position else ()


def spend_what_the_lost_peer_held(real, lender, name):
    lender._struck[-1] += lender._held.get(name, ())
    real(lender, name)


def hand_in_at_once(real, pace):
    return True


def collect_for_members_only(real, attempts, step, awaited):
    real(attempts, step, False)


def collect_unchecked(real, attempts, step, awaited):
    if step.attempt:
        step.attempt.collected_checksum = None
    real(attempts, step, awaited)


def believe_any_download(real, attempt):
    return set(attempt.checksums)


def commit_once_reduced(real, attempt):
    return attempt.reduced is not None


def blame_the_caller(real, attempts, step, caller, *failure):
    real(attempts, step, caller, *failure)
    if caller.name in step.contributions:
        step.unusable.add(caller.name)


def always_dial_the_donor(real, joiners, joiner, donor):
    return bool(joiners._mesh.by_channel[donor.channel_id].contact.address)


def keep_quiet_about_collection(real, attempts, step, attempt, event, now):
    real(attempts, step, attempt, event, now)
    if event.done and attempt.uncollected:
        attempt.uncollected.clear()


def trust_every_path(real, mesh, reducer, peers, now):
    return True


BUGS = [
    (Run, "_contribute", accept_stale_contributions, "nothing stale"),
    (Steps, "remove", drop_a_bystander_with_the_lost_peer, "only its own batch"),
    (Participation, "handed", always_say_included, "`included` tells the truth"),
    (Step, "expect", do_nothing, "is awaited"),
    (Step, "withdraw", keep_waiting_for_the_departed, "no wait for the departed"),
    (History, "get", replay_the_latest_payload, "one answer"),
    (PeerState, "receive", ignore_retries, "only its own batch"),
    (PeerState, "fetch_ended", do_nothing, "the run goes on"),
    (Drift, "compare_founders", trust_all_founders, "one state"),
    (Drift, "compare", do_nothing, "drift is left out"),
    (PeerState, "hello", claim_the_groups_state, "one state"),
    (
        PeerStateTransfer,
        "donate",
        donate_as_of_the_step_before,
        "in order|one state|the run goes on",
    ),
    (PeerStateTransfer, "broke", do_nothing, "the run goes on"),
    (ReconnectGrace, "recover", do_nothing, "is awaited|only its own batch"),
    (ReconnectGrace, "thawed", do_nothing, "is awaited|only its own batch"),
    (RunSelector, "_overrules", do_nothing, "a healthy peer stays"),
    (RunSelector, "_missed_first_commit", do_nothing, "is awaited"),
    (RunSelector, "restore", forget_the_members, "is awaited|only its own batch"),
    (CoordinatorLeases, "_free", lend_what_others_hold, "no sample counts twice"),
    (CoordinatorLeases, "remove", spend_what_the_lost_peer_held, "no sample is lost"),
    (CoordinatorLeases, "_strike", do_nothing, "the run goes on|the run ends|nothing spins"),
    (PeerTargetWeight, "verdict", hand_in_at_once, "target_weight"),
]
SHARING_BUGS = [
    (Attempts, "collect", do_nothing, "within reach"),
    (Attempts, "collect", collect_for_members_only, "no gap in what is retained"),
    (Attempts, "collect", collect_unchecked, "the coordinator's copy is right"),
    (Attempt, "delivered", believe_any_download, "within reach"),
    (Attempt, "finished", commit_once_reduced, "within reach"),
    (Attempts, "fail", blame_the_caller, "only its own batch"),
    (Attempts, "fail", do_nothing, "the run goes on"),
    (Attempts, "check_collection", do_nothing, "the run goes on"),
    (Attempts, "collecting", keep_quiet_about_collection, "no silent wait"),
    (Steps, "lose_reducer", do_nothing, "no wait for the departed"),
    (CoordinatorStateTransfer, "_may_dial", always_dial_the_donor, "a path's failure"),
    (Routes, "usable", trust_every_path, "a plan uses only"),
]
SEEDS = range(8000)
"""More than are needed, since any change to the messages or the plans reshuffles them."""
RARE = [3920]
"""Seeds that showed a bug which few do. They are tried first, to save time while they still do."""
CASES = [(*bug, [*RARE, *SEEDS]) for bug in BUGS] + [(*bug, SEEDS[1::2]) for bug in SHARING_BUGS]


@pytest.mark.parametrize(
    ("owner", "method", "bug", "broken_promise", "seeds"),
    CASES,
    ids=[f"{owner.__name__}.{method}-{bug.__name__}" for owner, method, bug, *_ in CASES],
)
@pytest.mark.timeout(600)
@pytest.mark.slow
def test_a_planted_bug_is_caught_and_its_seed_named(
    monkeypatch, owner, method, bug, broken_promise, seeds
):
    real = getattr(owner, method)
    if isinstance(real, property):
        monkeypatch.setattr(owner, method, property(partial(bug, real.fget)))
    else:
        monkeypatch.setattr(owner, method, lambda *arguments: bug(real, *arguments))
    caught = next((e for e in failures(seeds) if re.search(broken_promise, str(e))), None)
    assert caught, "no seed shows the bug"
    assert "python -m tests.simulation --seed" in caught.__notes__[0]
