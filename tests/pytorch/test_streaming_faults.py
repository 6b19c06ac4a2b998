"""Streaming DiLoCo through a killed peer and a killed coordinator, in mid-exchange."""

import signal

import pytest

from tests.pytorch.support import ROOT, assert_close, background, train
from tests.pytorch.test_diloco import assert_agreed
from tests.pytorch.test_streaming import FIXED, OPTIONS, H, Reference, finish
from tests.support.waiting import WAIT_SECONDS, until

VICTIM = """
import sys, types
from tests.pytorch.test_streaming import FIXED, OPTIONS, H, Learner

peer = Learner(types.SimpleNamespace(url=sys.argv[1]), "c", **OPTIONS, **FIXED).train(H)
print("handed in", flush=True)
sys.stdin.read()
"""


def test_a_peer_that_is_killed_with_a_fragment_under_way_costs_only_its_own_work(
    coordinator, learner, script
):
    hub = coordinator(start_peers=3, heartbeat_timeout=60)
    a, b = (learner(hub, name, **OPTIONS, **FIXED) for name in "ab")
    victim = script(VICTIM, hub.url, cwd=ROOT)
    train([a, b], H - 1)
    victim.expect("handed in")
    victim.signal(signal.SIGKILL)
    until(lambda: hub.stats()["lost_peers"])
    train([a, b], 3 * H)
    finish(a, b)
    reference = Reference("abc").until(H // 2, closes=False)
    del reference.workers["c"]
    assert_agreed(a, b)
    assert_close(a, reference.until(3 * H))


@pytest.mark.parametrize("codec", ["none", "int8"], ids=["inline", "streamed"])
@pytest.mark.parametrize("journal", [True, False], ids=["journal", "no_journal"])
@pytest.mark.parametrize("committed", [True, False], ids=["committed", "open"])
def test_a_coordinator_that_is_killed_in_mid_exchange_costs_nothing(
    daemon, team, learner, tmp_path, codec, journal, committed
):
    settings = {"start_peers": 2, "compression": codec, "heartbeat_timeout": 60}
    settings |= {"state_dir": tmp_path} if journal else {}
    hub = daemon(**settings)
    a, b = (learner(hub, name, **OPTIONS) for name in "ab")
    ahead = background(a.train, 2 * H + 1)
    b.train(2 * H + 1 if committed else 2 * H - 1)
    ahead.result(WAIT_SECONDS)
    until(lambda: hub.stats()["step"] == 3 + committed)
    hub.signal(signal.SIGKILL)
    hub.wait()
    daemon(listen=hub.url.removeprefix("http://"), **settings)
    _, *unbroken = team("ab", {"compression": codec}, **OPTIONS)
    for peers in [a, b], unbroken:
        train(peers, 4 * H)
        finish(*peers)
    assert_agreed(a, b, *unbroken)
