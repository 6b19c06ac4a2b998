"""Who gets a share, and how large, as `/stats` shows it."""

import numpy as np
import pytest

import gradnet
from tests.sharded.site import ANY_PORT, GRADIENTS
from tests.support.group import INLINE, assert_mean, full, noise, step

A_BLOCK_OR_TWO = 0.03


async def test_peers_that_do_not_listen_make_a_star(site):
    site = await site()
    await site.join("ab", listen=None)
    assert site.hub.stats()["plan"] is None
    await site.step()
    assert site.shares() == {"coordinator": 1}


async def test_listening_peers_beside_the_coordinator_share_all_among_them(site):
    site = await site()
    peers = await site.join("abc")
    await site.step()
    assert site.shares() == pytest.approx(dict.fromkeys("abc", 1 / 3), abs=A_BLOCK_OR_TWO)
    stats = site.hub.stats()
    assert stats["bytes_received"] == 3 * GRADIENTS[0].nbytes
    for peer in peers:
        own = await site.stats_of(peer)
        assert own["shares_reduced"] == 1
        assert own["bytes_sent"] == pytest.approx(2 / 3 * GRADIENTS[0].nbytes, rel=0.05)


async def test_on_one_machine_peers_sum_by_default_only_a_large_gradient(site):
    site = await site()
    peers = await site.join("ab", listen="auto")
    for name, values, reducers in (("small", 2**20, {"coordinator"}), ("large", 2**23, {*"ab"})):
        given = [dict.fromkeys(("small", "large")) | {name: full(values, n)} for n in (1, 3)]
        assert all((result.gradients[name] == 2).all() for result in await step(peers, given))
        assert site.shares().keys() == reducers


async def test_a_small_gradient_stays_with_the_coordinator(site):
    site = await site()
    peers, gradients = await site.join("ab"), [noise(INLINE, seed) for seed in range(2)]
    assert_mean((await step(peers, gradients))[0], gradients)
    assert [(await site.stats_of(peer))["shares_reduced"] for peer in peers] == [0, 0]


async def test_a_lone_peer_dials_no_reducer(site):
    site = await site()
    await site.peer("a")
    wired = await site.wired(site.reducer, "r")
    await site.step()
    assert (site.shares(), wired.front.requests) == ({"coordinator": 1}, [])


async def test_dedicated_reducers_share_in_proportion_to_their_links(site):
    site = await site(bandwidth="100Mbit")
    await site.join("ab", listen=None)
    await site.reducer("wide", bandwidth="300Mbit")
    await site.step()
    assert site.shares() == pytest.approx({"coordinator": 0.25, "wide": 0.75}, abs=A_BLOCK_OR_TWO)


async def test_a_narrow_coordinator_is_named_as_the_bottleneck_until_it_is_relieved(site, caplog):
    rate = 2 * GRADIENTS[0].nbytes / 0.7
    site = await site(bandwidth=8 * rate)
    link = site.relay(site.hub.url)
    link.throttle("upload", rate / 2)
    await site.join("ab", url=link.url, listen=None, bandwidth="1Gbit")
    await site.step_until(lambda: site.hub.stats()["plan"]["bottleneck"])
    advice = site.hub.stats()["plan"]["bottleneck"]
    assert all(words in advice for words in ("coordinator's link", "listen=", "gradnet reducer"))
    assert caplog.messages.count(advice) == 1
    await site.reducer(bandwidth="10Gbit")
    await site.step()
    assert site.hub.stats()["plan"]["bottleneck"] is None


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"advertise": "127.0.0.1:9"}, "advertise needs listen"),
        ({"listen": ANY_PORT, "advertise": "no host:9"}, "advertise"),
        ({"listen": ANY_PORT, "advertise": "a..b:9"}, "advertise"),
        ({"bandwidth": "fast"}, "bandwidth"),
        ({"bandwidth": 0}, "bandwidth"),
        ({"bandwidth": np.inf}, "bandwidth"),
        ({"bandwidth": 1e30}, "bandwidth"),
    ],
)
async def test_a_bad_keyword_is_a_config_error(site, options, complaint):
    site = await site()
    with pytest.raises(gradnet.ConfigError, match=complaint):
        await site.peer("a", **{"listen": None} | options)
