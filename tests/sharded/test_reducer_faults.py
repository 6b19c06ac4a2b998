"""Whatever befalls a reducer or the paths to it, the step commits with every survivor's work."""

import asyncio
from itertools import product

import numpy as np
import pytest

from tests.sharded.site import GRADIENTS, WITHIN_A_SHARE, Wired
from tests.support.group import STREAMED, assert_mean, assert_one_answer, begin, step
from tests.support.waiting import until_async

PHASES = ["idle", "upload", "download", "share"]
HOMES = ["peer", "reducer"]


@pytest.fixture
def troubled(site):
    """A site after one step, with the peers `a` and `b`, and the reducer `r` behind relays."""

    async def start(home, **settings):
        made = await site(**settings)
        await made.peer("a")
        await made.peer("b", listen=None)
        wired = await made.wired(getattr(made, home), "r")
        await made.step()
        assert made.shares().keys() == {"a", "r"}
        return made, wired

    return start


async def with_an_absentee(site):
    """A peer that is away, so that reducers have to send the coordinator their shares."""
    absentee = await site.peer("z", listen=None, from_step="latest")
    site.peers.remove(absentee)
    absentee.away().__enter__()
    await until_async(lambda: site.hub.get("/peers")[-1]["state"] == "away")
    return absentee


async def assert_gets(absentee, result):
    while not (missed := await absentee.missed()):
        await asyncio.sleep(0.005)
    assert_one_answer([result, *missed])


def relay_of(wired, stream):
    return wired.uplink if stream == "share" else wired.front


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("stream", ["upload", "download", "share"])
async def test_a_cut_stream_costs_an_attempt_and_the_reducer_is_used_again(troubled, home, stream):
    site, wired = await troubled(home)
    absentee = await with_an_absentee(site)
    cut = relay_of(wired, stream).cut(stream, WITHIN_A_SHARE)
    await assert_gets(absentee, await site.step())
    assert cut.hits
    await site.step_until(lambda: "r" in site.shares())
    assert site.hub.stats()["failed_steps"] == 0


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("stream", ["download", "share"])
async def test_a_damaged_share_reaches_no_caller(troubled, home, stream):
    site, wired = await troubled(home)
    absentee = await with_an_absentee(site) if stream == "share" else None
    damage = relay_of(wired, stream).damage(stream, WITHIN_A_SHARE)
    result = await site.step()
    assert damage.hits
    if absentee:
        await assert_gets(absentee, result)


@pytest.mark.parametrize("stream", ["upload", "download", "share"])
async def test_a_stalled_stream_is_given_up_and_nobody_is_left_out(troubled, stream):
    site, wired = await troubled("reducer", timeout=1)
    if stream == "share":
        await with_an_absentee(site)
    stall = relay_of(wired, stream).stall(stream, WITHIN_A_SHARE)
    await site.step()
    assert stall.hits
    assert site.hub.stats()["failed_steps"] == 0


async def test_a_slow_path_needs_no_longer_timeout(troubled):
    site, wired = await troubled("peer", timeout=1)
    wired.front.throttle("upload", 2 * STREAMED / 1.4)
    await site.step()
    record = site.hub.get("/steps/2")
    assert (record["attempts"], record["status"]) == (1, "completed")
    assert record["seconds"] > 1


async def test_a_stream_that_broke_between_steps_costs_no_share(troubled):
    site, wired = await troubled("reducer")
    wired.front.unplug()
    wired.mend()
    await site.step_until(lambda: "r" in site.shares())
    assert site.hub.stats()["failed_steps"] == 0


@pytest.mark.parametrize(
    ("strike", "home", "phase"),
    [
        *product([Wired.die], HOMES, PHASES),
        *zip([Wired.freeze] * 4, ["reducer", "peer", "reducer", "peer"], PHASES, strict=True),
    ],
)
async def test_a_lost_reducer_costs_at_most_its_own_batch(troubled, home, phase, strike):
    site, wired = await troubled(home, heartbeat_timeout=1.5 if strike is Wired.freeze else 60)
    absentee = await with_an_absentee(site)
    if phase == "idle":
        strike(wired)
    stall = relay_of(wired, phase).stall(phase, WITHIN_A_SHARE)
    calls = [begin(peer, gradient) for peer, gradient in zip(site.peers, GRADIENTS, strict=False)]
    await until_async(lambda: stall.hits or phase == "idle")
    strike(wired)
    results = await asyncio.gather(*calls[:2])
    assert results[0].contributors == ["a", "b"]
    assert_mean(results[0], GRADIENTS[:2])
    await assert_gets(absentee, results[0])
    stall.release()
    wired.mend()
    assert_one_answer(await asyncio.gather(*calls))
    if home == "peer":
        await wired.node.missed()
    await site.step_until(lambda: "r" in site.shares())


async def test_a_reducer_lost_while_links_are_probed_holds_no_step(site):
    site = await site()
    await site.join("ab")
    wired = await site.wired(site.reducer, "r")
    stall = wired.front.stall("download")
    stepping = asyncio.create_task(site.step())
    await until_async(lambda: stall.hits)
    wired.die()
    await stepping
    assert site.shares().keys() == {"a", "b"}


@pytest.mark.parametrize("home", HOMES)
async def test_a_reducer_lost_after_the_commit_takes_no_result_with_it(site, home):
    """`b` has a spoilt copy, hears of the commit, and can fetch only once the reducer is gone."""
    site = await site()
    uplink = site.relay(site.hub.url)
    await site.peer("b", uplink.url, listen=None)
    await site.peer("a", listen=None)
    wired = await site.wired(getattr(site, home), "r")
    await site.step()
    wired.front.damage("download", WITHIN_A_SHARE, times=2)
    stall = uplink.stall("fetch")
    calls = [begin(peer, gradient) for peer, gradient in zip(site.peers, GRADIENTS, strict=False)]
    await until_async(lambda: stall.hits and all(call.done() for call in calls[1:]))
    wired.die()
    stall.release()
    results = await asyncio.gather(*calls)
    assert_one_answer(results)
    assert_mean(results[0], GRADIENTS[: len(calls)])


async def test_a_contributor_lost_in_mid_upload_takes_no_reducer_out(site):
    site = await site()
    a, b = await site.join("ab")
    uplink = site.relay(site.hub.url)
    c = await site.peer("c", uplink.url, listen=None)
    wired = await site.wired(site.reducer, "r")
    await site.step()
    stall = wired.front.stall("upload", WITHIN_A_SHARE)
    doomed, stepping = begin(c, GRADIENTS[2]), asyncio.create_task(site.step([a, b]))
    await until_async(lambda: stall.hits)
    doomed.cancel()
    await c.close()
    await stepping
    site.peers.remove(c)
    await site.step_until(lambda: site.shares().keys() == {"a", "b", "r"})


@pytest.mark.parametrize("where", [0, STREAMED // 2, -1], ids=["coordinator", "peer", "dedicated"])
async def test_nan_in_one_share_leaves_out_the_whole_contribution(site, where):
    site = await site(bandwidth="1Gbit")
    peers = await site.join("abc", bandwidth="1Gbit")
    await site.reducer(bandwidth="1Gbit")
    spoilt = GRADIENTS[2].copy()
    spoilt[where] = np.nan
    results = await step(peers, [*GRADIENTS[:2], spoilt])
    assert_one_answer(results)
    assert_mean(results[0], GRADIENTS[:2])
    assert [result.included for result in results] == [True, True, False]
    assert "NaN" in site.hub.get("/steps/1")["peers"]["c"]["reason"]
    await site.step()
    assert site.shares().keys() == {"coordinator", "a", "b", "c", "dedicated"}


async def test_a_step_with_nan_in_every_contribution_is_skipped(site):
    site = await site()
    gradients = [gradient.copy() for gradient in GRADIENTS[:2]]
    gradients[0][0] = gradients[1][-1] = np.inf
    for result in await step(await site.join("ab"), gradients):
        assert result.skipped
        assert not result.gradients.any()
    await site.step()
