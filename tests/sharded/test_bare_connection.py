"""The faults of a stream in a WebSocket, on the bare connection that is used where it can be."""

from unittest.mock import Mock

import pytest

from gradnet.reducer import host
from tests.faults.test_streams import (  # noqa: F401
    GRADIENTS,
    HALF,
    assert_both_count,
    pair,
    test_a_peer_that_leaves_after_its_upload_still_counts,
    test_a_spoilt_download_is_fetched_again,
    test_a_stalled_download_holds_nobody_up_and_its_contribution_counts,
    test_a_stalled_upload_is_left_out_and_its_peer_gets_the_result,
    test_a_stalled_upload_is_waited_for_if_min_peers_needs_it,
    test_an_upload_that_keeps_breaking_fails_only_its_own_caller,
    test_the_result_flows_back_while_a_fast_upload_is_held_to_a_window,
)
from tests.support.group import STREAMED, group, join, step  # noqa: F401
from tests.support.relay import Relay
from tests.support.waiting import until_async


@pytest.fixture
def relay(stopped_later):
    return lambda url: stopped_later(Relay(url, upgrades=True))


def count(link, word):
    return sum(word in head for head in link.requests)


@pytest.mark.parametrize(
    ("after", "retries"), [(0, 0), (HALF, 1), (4 * STREAMED, 1)], ids=["upgrade", "middle", "end"]
)
async def test_a_cut_stream_is_unseen_by_the_callers(pair, after, retries):  # noqa: F811
    hub, link, peers = await pair()
    cut = link.cut("upload", after)
    assert_both_count(await step(peers, GRADIENTS))
    assert (cut.hits, hub.stats()["retries"]) == (1, retries)


@pytest.mark.parametrize(("upgrades", "dials", "websockets"), [(True, 1, 0), (False, 2, 2)])
async def test_a_stream_is_kept_and_a_blocked_upgrade_is_tried_twice(
    site, upgrades, dials, websockets
):
    site = await site()
    link = site.relay(site.hub.url, upgrades)
    await site.peer("a", link.url, listen=None)
    for _ in range(3):
        await site.step()
    assert (count(link, b"gradnet-stream"), count(link, b"/v1/stream")) == (
        dials,
        dials + websockets,
    )


async def test_a_stream_is_kept_though_the_commit_overtakes_the_task_that_served_it(
    site, monkeypatch
):
    site, together = await site(), host.together
    ends = Mock(side_effect=host.Pipeline.end)

    async def lingering(*work):
        before = ends.call_count
        await together(*work)
        await until_async(lambda: ends.call_count > before)

    monkeypatch.setattr(host, "together", lingering)
    monkeypatch.setattr(host.Pipeline, "end", lambda self: ends(self))
    link = site.relay(site.hub.url)
    await site.peer("a", link.url, listen=None)
    for _ in range(3):
        await site.step()
    assert (count(link, b"/v1/stream"), site.hub.stats()["retries"]) == (1, 0)


async def test_a_cut_stream_to_the_coordinator_takes_no_other_reducer_out(site):
    site = await site(bandwidth="1Gbit")
    link = site.relay(site.hub.url)
    await site.join("abc", url=link.url, bandwidth="1Gbit")
    await site.step()
    before, cut = site.shares(), link.cut("upload", HALF // 4)
    await site.step()
    assert (cut.hits, site.hub.stats()["retries"]) == (1, 1)
    assert site.shares() == before
