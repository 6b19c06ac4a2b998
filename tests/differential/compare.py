"""Runs a loop both ways, and requires equal results or the refusal that its habits predict."""

import itertools
import math
import warnings

import torch

from gradnet import ConfigError, StateError
from tests.differential.group import run_on_gradnet
from tests.differential.habits import CURES
from tests.differential.parts import batches_of
from tests.differential.reference import Reference, Step, usable

EQUAL = "equal"
_TOLERANCE = 1e-9


def compare(habits):
    """Returns `EQUAL`, or the cause of the refusal. Anything else raises."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # After overflows.
        groups = run_on_gradnet(habits)
        if habits.refusals:
            return _cause_of_refusal(habits, groups[0])
        try:
            _compare_groups(habits, groups)
        except Exception as error:  # A replay's timing may differ, so keep this run's.
            weights = [(r["step"], _weights(r)) for group in groups for r in group.records]
            error.add_note(f"The steps' weights were {weights}")
            raise
    return EQUAL


def _compare_groups(habits, groups):
    steps = []
    for group in groups:
        for error in group.errors.values():
            raise error
        steps[group.first :] = [_step(habits, group, record) for record in group.records]
        _compare_peers(habits, group, steps)


def _weights(record):
    return {n: p["weight"] for n, p in record["peers"].items() if p["status"] == "aggregated"}


def _cause_of_refusal(habits, group):
    assert not group.ends, f"{list(group.ends)} trained to the end, despite {habits.refusals}"
    for error in group.errors.values():
        causes = [cause for cause in habits.refusals if CURES[cause] in str(error)]
        if not (causes and isinstance(error, ConfigError | StateError)):
            raise error
    return causes[0]


def _step(habits, group, record):
    """Check a step's record against the habits, and tell who took part."""
    done, weights, peers = record["step"] - 1, _weights(record), []
    required = habits.steady_peers if done < group.last else set()  # A late turn may overshoot.
    for name in sorted(weights.keys() | required):
        batches = batches_of(habits, name, done)
        expected = sum(batches[number].size for number in usable(habits, batches))
        if weights.get(name) == expected:
            peers.append(name)
        else:
            excused = weights.get(name) == 0 and _may_be_out_of_rhythm(habits, group, name, done)
            assert excused, f"step {done + 1} has weights {weights}, but {name} has {expected}"
    weighty = [name for name in weights if weights[name]]
    turns = {_turn(group.scripts[name], done) for name in weighty or weights}
    assert len(turns) == 1, f"step {done + 1} mixes turns"
    if weighty:
        return Step(peers, turns.pop(), [])
    return Step([], turns.pop(), [name for name, s in group.scripts.items() if done in s.turns])


def _may_be_out_of_rhythm(habits, group, name, done):
    """Where optimizers take turns, a peer that caught up or took a state has no weight at first."""
    if name not in habits.steady_peers:
        return bool(habits.turns)
    if group.first:
        takes_state = habits.resume.how == "one loads" and name != habits.resume.peer
    else:
        takes_state = not habits.same_start and name != habits.founders[0]
    return bool(habits.turns and takes_state and done < group.first + 2)


def _turn(script, done):
    return script.turns[max(step for step in script.turns if step <= done)]


def _compare_peers(habits, group, steps):
    reference, compared = Reference(habits), set()
    for step in steps:
        if group.first and reference.steps == group.first:
            reference.resume(habits.resume.peer)
        reference.train(step)
        for name, (last, snapshot) in group.ends.items():
            if last == reference.steps:
                turns = {step.turn for step in steps[group.first : last] if name in step.peers}
                _compare_snapshots(habits, name, snapshot, reference, turns)
                compared.add(name)
    assert compared == set(group.scripts), "a peer has ended at a step that has no record"
    for script in group.scripts.values():
        for step, average in script.averages.items():
            _compare_average(habits, average, reference.held_out_losses[step])


def _compare_snapshots(habits, name, snapshot, reference, turns):
    """`turns` are those in which that peer has trained."""
    expected = reference.snapshot(name)
    if habits.scheduling == "untracked" and turns != ({0, 1} if habits.turns else {0}):
        # Such a scheduler is sure to be in its place only once the peer has made a step with it.
        del expected["rates"], snapshot["rates"]
    torch.testing.assert_close(
        snapshot,
        expected,
        rtol=_TOLERANCE,
        atol=_TOLERANCE,
        msg=lambda text: f"{name} differs from one process after step {reference.steps}: {text}",
    )


def _compare_average(habits, average, losses):
    """No record tells who took part, so it may be any peers that include the steady ones."""
    sizes = range(1, len(losses) + 1)
    subsets = (names for size in sizes for names in itertools.combinations(losses, size))
    means = [
        torch.cat([losses[name] for name in names]).mean().item()
        for names in subsets
        if habits.steady_peers <= set(names)
    ]
    assert any(math.isclose(average, mean, rel_tol=_TOLERANCE) for mean in means), (
        f"the average is {average}, and none of {means}"
    )
