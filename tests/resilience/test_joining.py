"""Peers that need the group's state get it, and then follow the run."""

import signal
from pathlib import Path

import pytest

import gradnet
from gradnet.protocol.peer import results as peer_results
from gradnet.transport import requests
from tests.resilience.learners import Model, assert_one_model, finish, train
from tests.support.group import INLINE
from tests.support.waiting import until_async

DONOR = """
    import sys, gradnet
    from tests.resilience.learners import Model
    model = Model(int(sys.argv[2]), ballast=int(sys.argv[3]))
    with gradnet.connect(sys.argv[1], name="donor", state=model, listen="none") as peer:
        while True:
            for result in [peer.aggregate(model.gradient("donor")), *peer.missed()]:
                model.apply(result)
"""
BALLAST = 1_000_000


def heavy(size=INLINE):
    return Model(size, ballast=BALLAST)


async def join_slowly(donor, joiner, link, steps):
    """Start `joiner`, and let its download last while `donor` makes `steps`. Returns the first."""
    stall, reads = link.stall("state", after=BALLAST // 2), donor.model.reads
    joiner.start()
    while donor.model.reads == reads:
        await donor.step()
    await until_async(lambda: stall.hits)
    began = donor.peer.step
    await train([donor], began + steps)
    stall.release()
    return began


async def test_founders_that_differ_take_the_first_peers_state(coordinator, learner, size):
    hub = coordinator()
    peers = [await learner(hub.url, n, model=Model(size, v)) for n, v in [("c", 3), ("a", 1)]]
    await train(peers, 2)
    assert_one_model(peers, start=3.0)
    assert [each.resyncs for each in peers] == [[], [0]]
    assert peers[0].contributors[1] == ["a", "c"]


async def test_a_late_joiner_gets_the_state_and_contributes(coordinator, learner, size):
    hub = coordinator(retain_steps=2)
    a = await learner(hub.url, "a", size)
    await train([a], 5)
    b = await learner(hub.url, "b", model=Model(size, 9))
    assert hub.stats()["needing_state"] == ["b"]
    await finish([a.start(), b.start()])
    assert_one_model([a, b])
    assert b.resyncs[0] >= 5
    stats = hub.stats()
    assert (stats["needing_state"], stats["failed_steps"], stats["repairs"]) == ([], 0, 0)


@pytest.mark.parametrize("spill", [False, True], ids=["in memory", "on disk"])
async def test_results_stream_to_a_joiner_whose_download_takes_20_steps(
    coordinator, learner, relay, size, spill, monkeypatch
):
    files, on_disk = [], requests.on_disk
    monkeypatch.setattr(requests, "on_disk", lambda nbytes: files.append(nbytes) or on_disk(nbytes))
    if spill:
        monkeypatch.setattr(peer_results, "MAX_HELD_BYTES", 1)
    hub = coordinator(retain_steps=4, heartbeat_timeout="1h", drift_steps="none")
    link = relay(hub.url)
    a = await learner(hub.url, "a", model=heavy(size))
    await train([a], 5)
    b = await learner(link.url, "b", model=heavy(size))
    began = await join_slowly(a, b, link, 20)
    await finish([a.start(), b])
    assert_one_model([a, b])
    assert len(b.resyncs) == 1
    assert b.resyncs[0] <= began
    assert bool(files) == spill or size == INLINE  # Those mostly come with their commit.


@pytest.mark.parametrize(
    ("blow", "heartbeat_timeout"),
    [(signal.SIGKILL, "1h"), (signal.SIGSTOP, "1.5s")],
    ids=["killed", "frozen"],
)
async def test_a_transfer_goes_on_from_another_donor_if_the_first_is_lost(
    coordinator, learner, relay, script, blow, heartbeat_timeout
):
    hub = coordinator(start_peers=2, heartbeat_timeout=heartbeat_timeout)
    link = relay(hub.url)
    half = link.swallow("donation", after=BALLAST // 2)
    donor = script(DONOR, link.url, INLINE, BALLAST, cwd=Path(__file__).parents[2])
    a = await learner(hub.url, "a", model=heavy())
    await train([a], 3)
    b = (await learner(hub.url, "b", model=heavy())).start()
    await until_async(lambda: half.hits)  # Only the donor has handed in, so it was chosen.
    donor.signal(blow)
    await finish([a.start(), b])
    assert_one_model([a, b])
    assert b.model.loads == 1


@pytest.mark.parametrize("fault", ["cut", "damage"])
@pytest.mark.parametrize("stream", ["donation", "state"])
async def test_a_state_that_breaks_on_the_way_is_sent_again(
    coordinator, learner, relay, fault, stream
):
    link = relay(coordinator().url)
    blow = getattr(link, fault)(stream, after=2000)
    a = await learner(link.url, "a", model=heavy())
    await train([a], 2)
    b = await learner(link.url, "b", model=heavy())
    await finish([a.start(), b.start()])
    assert_one_model([a, b])
    assert (blow.hits, b.model.loads) == (1, 1)


async def test_a_state_that_never_arrives_is_an_error_for_the_joiner_alone(
    coordinator, learner, relay
):
    link = relay(coordinator().url)
    link.cut("state", after=2000, times=1000)
    a = (await learner(link.url, "a")).start()
    await a.contributes()
    b = await learner(link.url, "b")
    with pytest.raises(gradnet.OutOfStepError, match="the state keeps failing to come"):
        await b.step()
    await finish([a])
    assert_one_model([a])


async def test_a_joiner_that_replays_slower_than_steps_commit_is_waited_for(
    coordinator, learner, relay, caplog
):
    hub = coordinator(heartbeat_timeout=1, drift_steps="none")
    link = relay(hub.url)
    a = await learner(hub.url, "a", model=heavy())
    await train([a], 1)
    b = await learner(link.url, "b", model=heavy())

    async def at_half_the_pace():
        async for late in b.peer.missed():
            b.apply(late)
            due = a.peer.step + 2
            await until_async(lambda due=due: a.peer.step >= due or "not gaining" in caplog.text)

    b.catch_up = at_half_the_pace
    await join_slowly(a, b, link, 5)
    await finish([a.start(pause=0.01), b])
    assert_one_model([a, b])
    assert "not gaining; steps wait for it" in caplog.text


async def test_a_peer_that_restarts_under_its_old_name_replaces_the_one_that_lingers(
    coordinator, learner, size
):
    hub = coordinator()
    a, old = [(await learner(hub.url, name, size)).start() for name in "ab"]
    await old.contributes()
    new = (await learner(hub.url, "b", size)).start()
    with pytest.raises(gradnet.DisconnectedError, match="another peer joined under the name 'b'"):
        await old.task
    await finish([a, new])
    assert_one_model([a, new], gone=[old])
    assert max(record["weight"] for record in hub.get("/steps")) == 2


async def test_a_peer_that_was_cut_off_beyond_the_retained_results_gets_the_state(
    coordinator, learner, relay, size
):
    hub = coordinator(retain_steps=2)
    link = relay(hub.url)
    a, b = await learner(hub.url, "a", size), await learner(link.url, "b", size)
    await train([a, b], 2)
    link.unplug()
    await train([a], 8)
    link.plug_in()
    await finish([a.start(), b.start()])
    assert_one_model([a, b])
    assert b.resyncs[0] >= 8
