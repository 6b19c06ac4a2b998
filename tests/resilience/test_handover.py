"""The last peer with the state doesn't strand one that is away or still joining."""

import asyncio
import signal

import numpy as np
import pytest

import gradnet
from gradnet.protocol import messages as m
from gradnet.protocol.peer import results
from tests.protocol.test_state import founded
from tests.resilience.learners import assert_one_model, train
from tests.support.group import INLINE


@pytest.fixture
def forgetful(coordinator, monkeypatch):
    """A coordinator and peers that hold only two results."""
    monkeypatch.setattr(results, "MAX_HELD_BYTES", 0)
    monkeypatch.setattr(results, "JOINING_STEPS", 0)
    return coordinator(retain_steps=2)


@pytest.mark.parametrize("listen", [None, "127.0.0.1:0"], ids=["relayed", "direct"])
@pytest.mark.parametrize(("last", "resyncs"), [(4, []), (9, [9])], ids=["replayed", "resynced"])
async def test_a_peer_that_is_away_to_the_end_gets_the_final_model(
    forgetful, learner, caplog, listen, last, resyncs
):
    a, b = await learner(forgetful.url, "a", listen=listen), await learner(forgetful.url, "b")
    await train([a, b], 1)
    with b.peer.away():
        await train([a], last)
        await a.peer.close()
        assert b.model.loads == 0
    await b.catch_up()
    assert_one_model([a, b])
    assert (b.resyncs, "a stays to give its state to b" in caplog.text) == (resyncs, bool(resyncs))
    assert (await b.step()).included


@pytest.mark.parametrize("waiting", [False, True], ids=["still setting up", "in aggregate"])
async def test_a_joiner_gets_the_final_model(forgetful, learner, size, waiting):
    a = await learner(forgetful.url, "a", size)
    await train([a], 5)
    joiner = await learner(forgetful.url, "j", size)
    first_step = asyncio.create_task(joiner.step()) if waiting else joiner.step()
    await a.peer.close()
    assert (await first_step).resynced
    assert_one_model([a, joiner])


@pytest.mark.parametrize("trouble", ["exception", "unreadable"])
async def test_a_state_that_may_be_broken_is_not_handed_over(forgetful, learner, trouble):
    a = await learner(forgetful.url, "a")
    await train([a], 5)
    joiner = await learner(forgetful.url, "j")
    if trouble == "exception":
        with pytest.raises(ZeroDivisionError):
            async with a.peer:
                raise ZeroDivisionError
    else:
        del a.model.weights
        await a.peer.close()
    with pytest.raises(gradnet.OutOfStepError):
        await joiner.step()


PROGRAM = """
import sys, gradnet
from tests.resilience.learners import Model
model = Model({size})
peer = gradnet.connect(sys.argv[1], name="a", state=model, job="job")
for _ in range(5):
    model.apply(peer.aggregate(model.gradient("a")))
print("trained", flush=True)
input()
"""


@pytest.mark.slow
async def test_a_program_that_just_ends_hands_its_state_over(forgetful, script, learner):
    url = forgetful.url.replace("127.0.0.1", "localhost")
    program = script(PROGRAM.format(size=INLINE), url)
    program.expect("trained")
    joiner = await learner(forgetful.url, "j", job="job")
    program.tell()
    assert (await joiner.step()).resynced
    assert (joiner.model.updates, await asyncio.to_thread(program.wait)) == (5, 0)


@pytest.mark.slow
async def test_ctrl_c_ends_the_wait(coordinator, script, learner):
    hub = coordinator(heartbeat_timeout=600)
    program = script(PROGRAM.format(size=INLINE), hub.url)
    program.expect("trained")
    await learner(hub.url, "j", job="job")  # It answers nothing while this test blocks its loop.
    program.tell()
    program.expect("stays to give its state to j")
    program.signal(signal.SIGINT)
    program.wait()
    assert hub.stats()["members"] == 1


def leaving(*away, **settings):
    scene = founded("a", "b", "c", **settings)
    for name in away:
        scene.say(name, m.Away())
    scene.say("a", m.Leave(1))
    return scene


def test_nobody_stays_while_another_peer_trains():
    assert leaving("b").members == {"b", "c"}


def test_a_peer_that_is_awaited_but_far_behind_is_offered_the_state():
    scene = founded("a", "b", retain_steps=2)
    scene.say("b", m.Away())
    scene.steps(5, "a")
    scene.say("b", m.CaughtUp(6))
    scene.say("a", m.Leave(6))
    assert scene.got("b", m.StateOffer) == [m.StateOffer(5)]


def test_the_last_peer_stays_until_each_other_is_served_or_gone():
    scene = leaving("b", "c")
    scene.say("b", m.Served())
    assert "a" in scene.members
    scene.crash("c")
    assert (scene.members, scene.peers["a"].state) == ({"b"}, "left")


def test_it_stays_no_longer_than_catch_up_timeout_and_holds_up_no_step():
    scene = leaving("b", "c", catch_up_timeout=2)
    scene.hand_in("b")
    assert (scene.results("b"), scene.members) == (["abc", "b"], {"a", "b", "c"})
    scene.wait(2.1)
    assert scene.members == {"b", "c"}


async def test_a_joiner_that_changes_its_state_after_asking_gets_all_of_the_groups(coordinator):
    class Model:
        def __init__(self, first):
            self.state = {"first": np.full(100, first), "shared": np.ones(100)}

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    url, donor, joiner = coordinator().url, Model(0.5), Model(2.0)
    async with gradnet.connect_async(url, state=donor) as a:
        await a.aggregate(np.ones(1))
        async with gradnet.connect_async(url, state=joiner) as b:
            with pytest.raises(gradnet.StepTimeoutError):
                await b.aggregate(np.ones(1), timeout=0)
            joiner.state["shared"] += 1
            joining = asyncio.create_task(b.aggregate(np.ones(1)))
            while not joining.done():
                step = asyncio.create_task(a.aggregate(np.ones(1)))
                await asyncio.wait([step, joining], return_when=asyncio.FIRST_COMPLETED)
            assert joining.result().resynced
        await step
    np.testing.assert_equal(joiner.state, donor.state)
