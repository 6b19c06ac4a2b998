"""Following the coordinator's advice, with real peers behind slow links."""

import time
from types import SimpleNamespace

import pytest

from gradnet.torch import DiLoCo
from tests.pytorch.support import Learner, each, mlp
from tests.support.relay import Relay

BATCH_SECONDS = 0.05
BYTES_PER_SECOND = 200_000


@pytest.mark.slow
def test_peers_that_follow_the_advice_compute_nearly_all_the_time(
    coordinator, learner, stopped_later
):
    def stats_after(steps, compression="none", **options):
        def work(peer):
            while peer.global_step < steps:
                time.sleep(BATCH_SECONDS)
                peer.step()

        hub, peers = coordinator(start_peers=2, compression=compression), []
        for name in "ab":
            link = stopped_later(Relay(hub.url))
            for stream in "upload", "download":
                link.throttle(stream, BYTES_PER_SECOND)
            given = {"model": lambda: mlp(6000), "listen": "none", "own_data": True, **options}
            peers.append(learner(SimpleNamespace(url=link.url), name, **given))
        each(peers, work)
        stats = hub.stats()
        each(peers, Learner.stop)
        return stats

    before = stats_after(5)
    assert before["compute_share"] < 0.3
    advised = {key: value for key, value in before["tuning"].items() if key != "text"}
    assert advised["compression"] == "int4"
    after = stats_after(3 * advised["local_steps"], wrap=DiLoCo, **advised)
    assert after["compute_share"] > 0.9
    assert after["tuning"] is None
