"""The coordinator holds no shared-out result by itself. Whoever needs one gets it all the same."""

import asyncio

import pytest

import gradnet
from tests.sharded.site import GRADIENTS, WITHIN_A_SHARE
from tests.support.group import assert_mean, assert_one_answer, begin, step
from tests.support.waiting import until_async


async def assert_catches_up(site, peer, results):
    """It is handed `results`, and counts in the next step."""
    for result in results:
        if result.step > peer.step:
            assert_one_answer([result, await peer.aggregate(GRADIENTS[2])])
    assert not await peer.missed()
    await site.step()


def state_of(site, name):
    return next(peer["state"] for peer in site.hub.get("/peers") if peer["name"] == name)


@pytest.mark.parametrize("absentee", ["a listener", "an outbound peer"])
async def test_a_peer_that_was_away_gets_every_result(site, absentee):
    site = await site()
    others = await site.join("ab")
    c = await site.peer("c", **{} if absentee == "a listener" else {"listen": None})
    await site.step()
    async with c.away():
        results = [await site.step(others) for _ in range(3)]
        assert site.shares().keys() == {"a", "b"}
    await assert_catches_up(site, c, results)


async def test_a_peer_with_nothing_to_hand_in_gets_the_result(site):
    site = await site()
    results = await step(await site.join("abc"), [*GRADIENTS[:2], None], [1, 1, 0])
    assert_mean(results[0], GRADIENTS[:2])
    assert {(result.digest, result.grad_norm) for result in results} == {
        (results[0].digest, results[0].grad_norm)
    }


async def test_a_peer_that_joins_in_mid_attempt_gets_its_result(site):
    site = await site()
    await site.join("ab")
    wired = await site.wired(site.reducer, "r")
    stall = wired.front.stall("download", WITHIN_A_SHARE)
    stepping = asyncio.create_task(site.step(site.peers[:]))
    await until_async(lambda: stall.hits)
    c = await site.peer("c")
    stall.release()
    await assert_catches_up(site, c, [await stepping])


@pytest.mark.parametrize("listen", [None, "127.0.0.1:0"], ids=["outbound", "listening"])
async def test_a_peer_that_dials_again_gets_every_result(site, listen):
    site = await site()
    others, uplink = await site.join("ab"), site.relay(site.hub.url)
    c = await site.peer("c", uplink.url, listen=listen)
    await site.step()
    uplink.unplug()
    await until_async(lambda: state_of(site, "c") == "lost")
    results = [await site.step(others) for _ in range(3)]
    uplink.plug_in()
    await assert_catches_up(site, c, results)
    assert ("c" in site.shares()) == bool(listen)


async def test_a_peer_cut_off_just_before_the_commit_gets_the_result(site):
    site = await site()
    await site.join("ab")
    uplink = site.relay(site.hub.url)
    await site.peer("c", uplink.url, listen=None)
    wired = await site.wired(site.reducer, "r")
    await site.step()
    stall = wired.front.stall("download", WITHIN_A_SHARE)
    stepping = asyncio.create_task(site.step())
    await until_async(lambda: stall.hits)
    swallow = uplink.swallow("replies")
    stall.release()
    await until_async(lambda: swallow.hits and site.hub.stats()["step"] == 2)
    uplink.unplug()
    uplink.plug_in()
    await stepping


async def replay(site, name, results, **options):
    peer = await site.peer(name, **options)
    for expected, result in zip(results, await peer.missed(), strict=True):
        assert_one_answer([expected, result])


async def leave(site, peer):
    await peer.close()
    site.peers.remove(peer)


@pytest.mark.parametrize("compression", ["none", "int8"])
async def test_a_late_joiner_without_a_state_is_replayed_by_the_peers(site, compression):
    site = await site(compression=compression)
    peers = await site.join("ab")
    results = [(await step(peers, [g * n for g in GRADIENTS[:2]]))[0] for n in (1, 2, 3)]
    assert site.shares().keys() == {"a", "b"}
    await replay(site, "c", results)


async def test_what_callers_do_to_their_results_is_not_replayed(site):
    site = await site()
    for result in await step(await site.join("ab"), GRADIENTS[:2]):
        result.gradients[:] = 0
    (result,) = await (await site.peer("c")).missed()
    assert_mean(result, GRADIENTS[:2])


async def test_peers_without_a_state_can_be_restarted_in_turn(site):
    site = await site()
    peers = await site.join("ab")
    results = [await site.step()]
    for peer in peers:
        await leave(site, peer)
        await replay(site, peer.name, results)
        results.append(await site.step())


@pytest.mark.parametrize("gone", range(3))
async def test_the_last_two_large_results_outlive_any_one_peer(site, gone):
    site = await site(retain_bytes=2**20)
    peers = await site.join("abc")
    results = [await site.step() for _ in range(4)]
    assert [len(peer._calls.node.exchanger.kept._by_step) for peer in peers] == [3, 3, 0]
    await leave(site, peers[gone])
    await replay(site, "d", results[2:], from_step=3)


async def test_a_frozen_keeper_is_passed_over(site):
    site = await site(heartbeat_timeout=2)
    wired = await site.wired(site.peer, "a")
    await site.peer("b")
    results = [await site.step()]
    wired.freeze()
    await replay(site, "c", results)


async def test_a_joiner_is_told_the_cures_if_all_keepers_have_gone(site):
    site = await site(retain_bytes=2**20)
    peers = await site.join("abc")
    await site.step()
    for peer in peers[:2]:
        await leave(site, peer)
    with pytest.raises(gradnet.OutOfStepError, match="state="):
        await (await site.peer("d")).aggregate(GRADIENTS[0])


@pytest.mark.parametrize("stateful", [False, True])
async def test_a_checkpoint_resumes_after_all_keepers_have_left(site, stateful):
    class Model(dict):
        state_dict, load_state_dict = dict.copy, dict.update

    site, options = await site(), {"state": Model(w=1)} if stateful else {}
    peers = await site.join("ab", **options)
    await site.step()
    position = peers[0].position
    await site.step()
    for peer in peers:
        await leave(site, peer)
    await site.join("ab", position=position, **options)
    assert (await site.step()).step == 2


async def test_kept_results_are_replayed_after_a_restart_from_the_journal(site, daemon, tmp_path):
    site = await site(daemon(state_dir=tmp_path), state_dir=tmp_path)
    await site.join("ab")
    results = [await site.step() for _ in range(2)]
    site.restart()
    results.append(await site.step())
    await replay(site, "c", results)


@pytest.mark.parametrize("journal", [True, False], ids=["journal", "no journal"])
async def test_a_coordinator_killed_in_mid_attempt_costs_no_step(site, daemon, tmp_path, journal):
    settings = {"state_dir": tmp_path} if journal else {}
    site = await site(daemon(**settings), **settings)
    await site.join("ab")
    await site.peer("c", listen=None)
    wired = await site.wired(site.reducer, "r")
    first = await site.step()
    stall = wired.front.stall("download", WITHIN_A_SHARE)
    stepping = asyncio.create_task(site.step())
    await until_async(lambda: stall.hits)
    site.restart()
    assert (await stepping).step == first.step + 1
    await site.step_until(lambda: site.shares().keys() == {"a", "b", "r"})


async def test_a_result_collected_for_an_absentee_outlives_the_coordinator(site, tmp_path):
    site = await site(state_dir=tmp_path)
    others, uplink = await site.join("ab"), site.relay(site.hub.url)
    c = await site.peer("c", uplink.url)
    await site.step()
    uplink.unplug()
    await until_async(lambda: state_of(site, "c") == "lost")
    results = [await site.step(others) for _ in range(2)]
    site.restart()
    call = begin(c, GRADIENTS[2])
    uplink.plug_in()
    assert_one_answer([results[0], await call])
    await assert_catches_up(site, c, results)
