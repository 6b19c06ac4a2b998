"""Jobs and runs stay apart, between real processes and over real sockets."""

import re

import pytest

import gradnet
from tests.resilience.learners import assert_one_model, finish, train
from tests.resilience.test_jobs import POSITION, checkpoint
from tests.support.waiting import until_async

FIT = """
import sys, numpy, gradnet
{before}
w = numpy.zeros(1)
with gradnet.connect(sys.argv[1]) as peer:
    print("joined")
    input()
    while peer.step < 100:
        for each in [peer.aggregate(w - {target}), *peer.missed()]:
            w -= 0.2 * each.gradients
print(w.round(3))
"""
PLUS, MINUS = FIT.format(before="", target=5), FIT.format(before="", target=-5)


def test_the_second_script_is_refused_and_fits_its_own_target_afterwards(coordinator, program):
    url = coordinator().url
    plus = program("plus.py", PLUS, url)
    plus.expect("joined")
    minus = program("minus.py", MINUS, url)
    assert minus.wait() == 1
    assert "the script is minus.py on this peer but plus.py in the run" in minus.stderr
    plus.tell()
    assert (plus.wait(), plus.stdout) == (0, "joined\n[5.]\n")

    minus = program("minus.py", MINUS, url)
    minus.tell()
    assert (minus.wait(), minus.stdout) == (0, "joined\n[-5.]\n")


def test_the_same_job_joins_however_it_is_started(coordinator, program, script):
    url = coordinator().url
    first = program("train.py", PLUS, url)
    first.expect("joined")
    refused = program("other.py", PLUS + "# Edited.", url)
    cure = refused.expect(r"give this peer job='(\S+)'")[1]
    peers = [
        first,
        program("elsewhere/train.py", PLUS + "# Edited.", url, "--batch-size=3"),
        program("package/train.py", PLUS, url, module="package.train"),
        program("train (copy).py", PLUS.replace("\n", "\r\n"), url),
        program("other.py", PLUS + "# Edited.", url, env={"GRADNET_JOB": cure}),
        program("unused.py", "", "-o", "profile", "train.py", url, module="cProfile"),
        script(PLUS, url),
    ]
    for peer in peers:
        peer.expect("(?m)^joined")
    for peer in peers:
        peer.tell()
    assert {(peer.wait(), peer.stdout) for peer in peers} == {(0, "joined\n[5.]\n")}


@pytest.mark.parametrize("journal", [True, False], ids=["journal", "none"])
async def test_the_job_and_the_ancestors_outlive_the_coordinator(
    coordinator, daemon, restart, learner, tmp_path, journal
):
    ancestor = await learner(coordinator().url, "a")
    await train([ancestor], 2)
    early = checkpoint(ancestor)
    await train([ancestor], 3)
    settings = {"retain_steps": 2} | ({"state_dir": tmp_path} if journal else {})
    hub = daemon(**settings)
    a = await learner(hub.url, "a", job="one", **checkpoint(ancestor))
    await train([a], 8)
    hub = restart(hub, **settings)
    await until_async(lambda: hub.stats()["members"])

    for job in ("two", None):
        with pytest.raises(gradnet.ConfigError, match="the run's is 'one'"):
            await learner(hub.url, "a", job=job)
    with pytest.raises(gradnet.OutOfStepError, match="unrelated run"):
        await learner(hub.url, "a", job="one", position=POSITION)
    b = await learner(hub.url, "b", job="one", **early)
    await finish([a.start(), b.start()])
    assert_one_model([a, b], gone=[ancestor])


async def test_a_position_lists_the_runs_that_made_its_steps(coordinator, learner):
    first = await learner(coordinator().url, "a")
    await train([first], 2)
    second = await learner(coordinator().url, "a", **checkpoint(first))
    assert second.peer.position == first.peer.position
    await train([second], 3)
    position = second.peer.position
    assert position["run_id"] == second.peer.run_id
    assert position["lineage"] == [[first.peer.run_id, 1], [second.peer.run_id, 3]]


def test_a_friend_who_starts_too_late_is_told_that_the_run_is_a_new_one(coordinator, script):
    hub, lines = coordinator(), []
    for names in ("ab", "c"):
        peers = []
        for name in names:
            peers.append(script(PLUS, hub.url, env={"GRADNET_NAME": name}))
            peers[-1].expect("(?m)^joined")
        for peer in peers:
            peer.tell()
        assert {peer.wait() for peer in peers} == {0}
        run_id = hub.stats()["run_id"]
        lines += [peer.stderr.replace(run_id, "ID").splitlines(True)[0] for peer in peers]
    assert lines == [
        "a began run ID at step 1, with no other peer so far\n",
        "b joined run ID at step 1, with a\n",
        "c began run ID at step 1, with no other peer so far\n",
    ]


@pytest.mark.parametrize(
    ("before", "count"),
    [
        ("logging.basicConfig()", 1),
        ("logging.basicConfig(level=logging.INFO)", 1),
        ("logging.basicConfig(level=logging.ERROR)", 0),
        ("logging.getLogger('gradnet').setLevel(logging.WARNING)", 0),
    ],
)
def test_the_announcement_follows_the_levels_that_a_program_sets(
    coordinator, script, before, count
):
    peer = script(FIT.format(before=f"import logging; {before}", target=5), coordinator().url)
    peer.tell()
    assert peer.wait() == 0
    assert len(re.findall("began run", peer.stderr)) == count
