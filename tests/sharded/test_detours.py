"""A pair of nodes that can't dial directly exchanges in reverse, or through the coordinator."""

import asyncio
import contextlib
import socket

import pytest

from gradnet.protocol.planning import probing
from tests.resilience.learners import Learner, Model, assert_one_model, finish, train
from tests.support.group import STREAMED
from tests.support.waiting import until_async

RATE = {"bandwidth": "1Gbit"}


@pytest.fixture
def dead_end(monkeypatch):
    """`dead_end(silent)` gives an address that refuses connections, or never answers on them."""
    monkeypatch.setattr(probing, "DIAL_SECONDS", 3600.0)
    monkeypatch.setattr(probing, "HOLD_SECONDS", 3600.0)
    with contextlib.ExitStack() as stack:

        def make(silent=False):
            sock = stack.enter_context(socket.socket())
            sock.bind(("127.0.0.1", 0))
            if silent:
                sock.listen()
            return f"127.0.0.1:{sock.getsockname()[1]}"

        yield make


@pytest.mark.parametrize("silent", [False, True])
@pytest.mark.parametrize("tls", [False, True])
async def test_a_peer_that_nobody_can_dial_sums_its_share_in_the_first_step(
    site, dead_end, silent, tls
):
    site = await site(heartbeat_timeout="1h")
    await site.join("ab", tls_self_signed=tls)
    await site.peer("c", advertise=dead_end(silent), tls_self_signed=tls)
    await site.step()
    assert site.shares().keys() == {"a", "b", "c"}
    await site.step()
    assert site.detours() == {("a", "c"): "reversed", ("b", "c"): "reversed"}
    assert (site.unreachable(), site.hub.stats()["retries"]) == ({}, 0)


async def blocked_pair(site, dead_end, url=None, silent=False):
    """Four peers, of which nobody can dial `a` or `b`. `a` reaches the coordinator at `url`."""
    await site.peer("a", url, advertise=dead_end(silent), **RATE)
    await site.peer("b", advertise=dead_end(silent), **RATE)
    await site.join("cd", **RATE)
    await site.step()
    relayed = {pair for pair, way in site.detours().items() if way == "relayed"}
    assert relayed == {("a", "b"), ("b", "a")}


@pytest.mark.parametrize(("upgrades", "silent"), [(True, True), (False, False)])
async def test_a_pair_that_cannot_dial_either_way_is_relayed(site, dead_end, upgrades, silent):
    site = await site(heartbeat_timeout="1h", **RATE)
    await blocked_pair(site, dead_end, site.relay(site.hub.url, upgrades).url, silent)
    await site.step()
    assert site.shares().keys() == {"coordinator", *"abcd"}
    assert site.hub.stats()["retries"] == 0


async def test_cut_detours_cost_an_attempt_and_are_opened_again(site, dead_end):
    site = await site(**RATE)
    link = site.relay(site.hub.url)
    await blocked_pair(site, dead_end, link.url)
    detours, cut = site.detours(), link.cut("upload", 1000)
    await site.step()
    assert cut.hits == 1
    await site.step_until(lambda: site.detours() == detours)


async def test_a_peer_that_leaves_takes_its_detours_along(site, dead_end):
    site = await site(**RATE)
    await blocked_pair(site, dead_end)
    await site.peers[0].close()
    await site.step(site.peers[1:])
    await until_async(lambda: not any("call 1 " in t.get_name() for t in asyncio.all_tasks()))
    assert site.detours() == {("c", "b"): "reversed", ("d", "b"): "reversed"}


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "none"], ids=["reversed", "relayed"])
async def test_a_joiner_does_not_wait_for_a_donor_behind_a_firewall(site, dead_end, listen, caplog):
    site = await site(heartbeat_timeout="1h")
    learners = []
    for name, options in (("a", {"advertise": dead_end(silent=True)}), ("b", {"listen": listen})):
        model = Model(STREAMED, value=len(learners))
        learners.append(Learner(await site.peer(name, state=model, **options), model))
        if name == "a":
            await train(learners, 2)
    await finish([each.start() for each in learners])
    assert_one_model(learners)
    assert "broke" not in caplog.text
