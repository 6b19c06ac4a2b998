"""The size of a site, from its `Hello` to `/peers`."""

import numpy as np
import pytest

import gradnet
from tests.support.ranks import peer_with_ranks
from tests.support.raw import RawPeer, hello
from tests.support.waiting import until


def ranks(hub):
    return {peer["name"]: peer["ranks"] for peer in hub.get("/peers")}


def test_a_peer_is_listed_with_the_ranks_that_it_last_joined_with(coordinator):
    hub = coordinator()
    with gradnet.connect(hub.url, name="single"):
        for size in (4, 2):
            with peer_with_ranks(hub.url, "site", size):
                assert ranks(hub) == {"single": 1, "site": size}
            until(lambda: hub.stats()["members"] == 1)
            assert ranks(hub) == {"single": 1, "site": size}
    schemas = hub.get("/openapi.json")["components"]["schemas"]
    assert schemas["PeerReport"]["properties"]["ranks"]["type"] == "integer"


def test_the_ranks_outlast_a_reconnect(coordinator, relay):
    hub = coordinator()
    link = relay(hub.url)
    with peer_with_ranks(link.url, "site", 4) as site:
        site.aggregate(np.ones(2))
        link.cut("control")
        site.aggregate(np.ones(2))
        assert any("site returned" in event["message"] for event in hub.get("/events"))
        assert ranks(hub) == {"site": 4}


@pytest.mark.parametrize("journal", [False, True])
def test_the_ranks_outlast_a_restart_of_the_coordinator(daemon, tmp_path, journal):
    settings = {"state_dir": tmp_path} if journal else {}
    hub = daemon(**settings)
    with peer_with_ranks(hub.url, "site", 4) as site:
        site.aggregate(np.ones(2))
        hub.stop()  # By SIGKILL.
        hub = daemon(listen=hub.url.removeprefix("http://"), **settings)
        assert site.aggregate(np.ones(2)).step == 2
        assert ranks(hub) == {"site": 4}


@pytest.mark.parametrize("bad", [0, 2**20 + 1, 2.0, True, "2"])
async def test_an_impossible_number_of_ranks_is_refused(coordinator, bad):
    hub = coordinator()
    async with RawPeer(hub.url) as peer:
        await peer.send(hello(ranks=bad))
        assert "malformed Hello: ranks" in (await peer.expect("Dismissed"))["reason"]
    assert not ranks(hub)


async def test_a_release_that_knows_no_ranks_is_one_process(coordinator):
    hub = coordinator()
    async with RawPeer(hub.url) as peer:
        await peer.join("old")
        assert ranks(hub) == {"old": 1}
