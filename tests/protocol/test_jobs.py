"""Peers of different jobs never share a run, and no run swallows a checkpoint from elsewhere."""

from dataclasses import replace

import pytest

from gradnet.protocol import messages as m
from gradnet.protocol.fields import Position
from gradnet.protocol.jobs import COMMAND, SCRIPT, Job, derived_job, difference
from gradnet.protocol.lineage import MAX_GENERATIONS, continued, maker_of
from tests.protocol.scene import Scene

PLUS = derived_job({SCRIPT: "plus.py", COMMAND: "1", "lr": "0.1"})
MINUS = derived_job({SCRIPT: "minus.py", COMMAND: "2", "lr": "0.1"})
NOTEBOOK = derived_job({"lr": "0.1"})

with_and_without_journal = pytest.mark.parametrize("journal", [True, False])


def trained(steps, *names, job=PLUS, **settings):
    scene = Scene(**settings)
    scene.join(*names, job=job, stateful=True)
    scene.steps(steps, *names)
    return scene


def checkpoint(scene, name, step=None):
    """What `name` would say in its `Hello`, had it saved after `step` or the last one."""
    commits = [c for c in scene.got(name, m.Commit) if step in (None, c.step)]
    lineage = scene.last(name, m.Welcome).lineage
    return {"stateful": True, "position": commits[-1].position, "lineage": lineage}


def foreign(step):
    return {"stateful": True, "position": Position(step, "other"), "lineage": (("other", 1),)}


def restart_and_return(scene, journal, name):
    commit, welcome = scene.last(name), scene.last(name, m.Welcome)
    scene.restart(journal)
    scene.connect(name)
    known = {"run_id": welcome.run_id, "job": welcome.job, "lineage": welcome.lineage}
    hello = replace(scene.hellos[name], tied_to_run=True, position=commit.position, commit=commit)
    scene.say(name, replace(hello, **known))


@pytest.mark.parametrize(
    ("peer", "run", "words"),
    [
        (MINUS, PLUS, "the script is minus.py on this peer but plus.py in the run"),
        (derived_job({"lr": "0.2"}), PLUS, "lr is 0.2 on this peer but 0.1 in the run"),
        (Job("x"), Job("y"), "its job is 'x', but the run's is 'y'"),
        (Job("x"), PLUS, f"its job is 'x', but the run's is '{PLUS.name}'"),
        (PLUS, Job("y"), "it names no job, but the run's is 'y'"),
        (NOTEBOOK, PLUS, None),
        (derived_job({SCRIPT: "plus.py", COMMAND: "edited"}), PLUS, None),
        (derived_job({SCRIPT: "copy.py", COMMAND: "1"}), PLUS, None),
        (Job(PLUS.name), PLUS, None),
        (PLUS, Job(PLUS.name), None),
    ],
)
def test_what_makes_two_jobs_differ(peer, run, words):
    assert difference(peer, run) == words


@pytest.mark.parametrize("name", ["b", "a"], ids=["stranger", "namesake"])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("brings", [{}, foreign(9)], ids=["nothing", "a later checkpoint"])
def test_another_job_is_refused_and_changes_nothing(name, steps, brings):
    scene = trained(steps, "a")
    member = scene.channels["a"]
    scene.join(name, job=MINUS, **brings)
    refusal = scene.dismissal(name)
    assert refusal.code == "job"
    assert f"job='{PLUS.name}'" in refusal.reason
    assert (member in scene.closed, scene.members, scene.stats.run_id) == (False, {"a"}, "run-1")


def test_a_run_learns_the_facets_that_its_founder_lacked():
    scene = trained(1, "notebook", job=NOTEBOOK)
    scene.join("plus", job=PLUS)
    scene.join("minus", job=MINUS)
    assert scene.members == {"notebook", "plus"}


@with_and_without_journal
def test_the_job_outlives_the_coordinator(journal):
    scene = trained(2, "a")
    restart_and_return(scene, journal, "a")
    scene.join("minus", job=MINUS)
    scene.join("plus", job=PLUS, stateful=True)
    assert scene.members == {"a", "plus"}


def test_another_job_waits_for_the_members_of_a_restored_run_and_is_then_refused():
    scene = trained(2, "a")
    commit = scene.last("a")
    scene.restart()
    scene.join("minus", job=MINUS, **checkpoint(scene, "a"))
    assert "waiting for a" in scene.last("minus", m.JoinPending).reason
    scene.redial("a", holding=commit)
    assert (scene.members, scene.dismissal("minus").code) == ({"a"}, "job")


@pytest.mark.parametrize("members", ["a", "ab"])
@pytest.mark.parametrize("oddity", [{"job": MINUS}, foreign(1)], ids=["job", "file"])
def test_a_stranger_does_not_end_the_wait_for_the_member_whose_name_it_has(members, oddity):
    scene = trained(2, *members)
    commit, hello = scene.last("a"), scene.hellos["a"]
    scene.restart()
    scene.join("a", **{"job": PLUS} | oddity)
    for name in members[1:]:
        scene.redial(name, holding=commit)
        scene.hand_in(name)
    scene.hellos["a"] = hello
    scene.redial("a", holding=commit)
    scene.hand_in("a")
    assert (scene.stats.run_id, scene.results("a")) == ("run-1", [members])


@pytest.mark.parametrize("name", ["b", "a"], ids=["stranger", "namesake"])
@pytest.mark.parametrize(
    ("oddity", "code"), [({"job": MINUS}, "job"), (foreign(1), "out_of_step")], ids=["job", "file"]
)
def test_a_stranger_that_finds_the_new_coordinator_first_is_not_given_the_members_state(
    name, oddity, code
):
    scene = trained(3, "a")
    commit, hello = scene.last("a"), scene.hellos["a"]
    scene.restart(journal=False)
    scene.join(name, **{"job": PLUS, "stateful": True} | oddity)
    scene.hand_in(name)
    own, welcome = scene.last(name), scene.last(name, m.Welcome)
    theirs = replace(scene.hellos[name], run_id=welcome.run_id, lineage=welcome.lineage)
    scene.hellos["a"] = hello
    scene.redial("a", holding=commit, lineage=(("run-1", 1),))
    assert scene.stats.digest == commit.digest

    scene.connect("late")
    scene.say("late", replace(theirs, tied_to_run=True, position=own.position, commit=own))
    assert scene.dismissal("late").code in (code, "replaced")
    assert scene.members == {"a"}


def test_a_member_of_a_long_gone_run_does_not_overrule_founders_of_another_job():
    scene = trained(2, "a")
    commit = scene.last("a")
    scene.restart(journal=False)
    scene.join("b", job=MINUS)
    scene.wait(6)
    scene.redial("a", holding=commit)
    scene.wait(6)
    assert "has ended" in scene.dismissal("a").reason
    assert scene.members == {"b"}


def test_job_follows_job_and_a_dedicated_reducer_stays():
    scene = trained(2, "a")
    scene.join("reducer", dedicated_reducer=True)
    saved = checkpoint(scene, "a")
    scene.leave("a")
    scene.join("b", job=MINUS, **saved)
    scene.join("c", job=PLUS)
    welcome = scene.last("b", m.Welcome)
    assert (welcome.run_id, welcome.step, welcome.job) == ("run-2", 2, MINUS)
    assert (scene.members, scene.stats.reducers) == ({"b"}, ["reducer"])


# Checkpoints


@pytest.mark.parametrize("retain_steps", [1000, 2])
@pytest.mark.parametrize("name", ["b", "a"], ids=["stranger", "namesake"])
@pytest.mark.parametrize("step", [1, 6, 7])
def test_an_unrelated_checkpoint_is_refused_wherever_the_group_is(step, name, retain_steps):
    scene = trained(6, "a", retain_steps=retain_steps)
    scene.join(name, **foreign(step))
    assert "start this peer without the checkpoint" in scene.dismissal(name).reason
    assert (scene.members, scene.stats.run_id) == ({"a"}, "run-1")


@pytest.mark.parametrize("step", [2, 5, 9])
def test_of_founders_with_unrelated_checkpoints_the_second_is_refused(step):
    scene = Scene(start_peers=2)
    scene.join("a", stateful=True, position=Position(5, "own"), lineage=(("own", 1),))
    scene.join("b", **foreign(step))
    assert scene.dismissal("b").code == "out_of_step"
    assert (scene.members, scene.stats.digest) == ({"a"}, "own")


def test_a_program_that_is_alone_may_load_any_checkpoint():
    scene = trained(3, "a")
    scene.join("a", succeeds=scene.hellos["a"].instance, **foreign(2))
    assert (scene.stats.run_id, scene.stats.digest) == ("run-2", "other")


@pytest.mark.parametrize("restart", [None, "with a journal", "without"])
def test_a_run_knows_its_ancestors_checkpoints_from_their_abandoned_branches(restart):
    scene, passed, abandoned = trained(0, "a", retain_steps=2), [], []
    for _ in range(3):
        start = scene.stats.step
        scene.steps(7, "a")
        passed += [checkpoint(scene, "a", start + 1), checkpoint(scene, "a", start + 2)]
        abandoned.append(checkpoint(scene, "a", start + 3))
        scene.leave("a")
        scene.join("a", **passed[-1])
    scene.steps(7, "a")
    assert scene.stats.run_id == "run-4"
    if restart:
        restart_and_return(scene, restart == "with a journal", "a")
    for saved in passed:
        scene.join("b", **saved)
        assert scene.last("b", m.Welcome).needs_state
    for number, saved in enumerate(abandoned, 1):
        scene.join("c", **saved)
        assert f"run-{number}, which the group left at {2 * number}" in scene.dismissal("c").reason


def test_a_retained_digest_outweighs_the_runs_id():
    scene = trained(3, "a")
    saved = checkpoint(scene, "a", 2)
    scene.join("same", **saved | {"lineage": (("other", 1),)})
    scene.join("dead-branch", **saved | {"position": Position(2, "other")})
    assert "another result of step 2" in scene.dismissal("dead-branch").reason
    assert scene.members == {"a", "same"}


def test_a_lineage_forgets_its_oldest_runs():
    lineage = ()
    for step in range(MAX_GENERATIONS + 1):
        lineage = continued(lineage, step, f"run-{step}")
    assert len(lineage) == MAX_GENERATIONS
    assert (maker_of(lineage, 1), maker_of(lineage, 2)) == (None, "run-1")


@pytest.mark.parametrize(("command", "warned"), [("1 other-arguments", False), ("edited", True)])
def test_a_script_of_the_same_name_with_another_text_is_warned(command, warned):
    scene = trained(1, "a")
    scene.join("b", job=derived_job({SCRIPT: "plus.py", COMMAND: command}), stateful=True)
    assert scene.members == {"a", "b"}
    assert any("another text" in notice.text for notice in scene.got("b", m.Notice)) == warned
    assert bool(scene.logged("another text")) == warned


@pytest.mark.parametrize("follows", [True, False])
def test_a_scripts_next_phase_waits_a_while_for_the_last_one_to_end(follows):
    scene = trained(1, "a", timeout=3)
    scene.join("b", job=derived_job({SCRIPT: "plus.py", COMMAND: "1", "lr": "0.01"}), stateful=True)
    assert "lr is 0.01" in scene.last("b", m.JoinPending).reason
    if follows:
        scene.leave("a")
        assert scene.last("b", m.Welcome).founding
    else:
        scene.wait(3.2)
        assert scene.dismissal("b").code == "job"


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_furthest_founder_wins_over_another_branch_in_any_order(order):
    saved = {
        "a": {"position": Position(300, "x"), "lineage": (("first", 1), ("second", 11))},
        "b": {"position": Position(12, "y"), "lineage": (("first", 1),)},
    }
    scene = Scene(start_peers=2)
    for name in order:
        scene.join(name, stateful=True, **saved[name])
    assert (scene.members, scene.last("a", m.Welcome).step) == ({"a"}, 300)


def test_a_peer_that_dials_again_does_not_evict_its_successor_with_a_checkpoint():
    scene = trained(0, "a", "b", start_peers=2)
    old = replace(scene.hellos["b"], run_id="run-1")
    scene.join("a", succeeds=scene.hellos["a"].instance, **foreign(2))
    scene.join("b", succeeds=old.instance, **foreign(2))
    successor = scene.channels["b"]
    scene.connect("b")
    scene.say("b", old)
    assert scene.dismissal("b").code == "replaced"
    assert successor not in scene.closed
