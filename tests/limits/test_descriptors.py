"""Too few file descriptors lead to a refusal that names the limit, at either end."""

import asyncio
import sys

import psutil
import pytest

import gradnet
from tests.support.group import full, step

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limit")

SIZE = 40_000  # Just too large for a control message.
PEER = """
    import os, resource, sys, numpy, gradnet

    with gradnet.connect(sys.argv[1]) as peer:
        peer.aggregate(None, weight=0)
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        while os.dup(0) < 99:
            pass
        try:
            peer.aggregate(numpy.ones(40_000))
        except gradnet.TransferError as error:
            print(error)
"""


async def test_a_coordinator_admits_only_as_many_peers_as_it_can_serve(daemon, join):
    hub = daemon(heartbeat_timeout="1h")
    assert hub.url
    psutil.Process(hub.pid).rlimit(psutil.RLIMIT_NOFILE, (124, 124))
    peers = await asyncio.gather(*(join(hub.url, f"p{number}") for number in range(20)))
    with pytest.raises(gradnet.UnreachableError, match=r"124 files.* only 20 peers.*ulimit -n"):
        await join(hub.url, "last", connect_timeout=2)
    results = await step(peers, [full(SIZE, 1)] * 20)
    assert (results[0].weight, hub.stats()["retries"]) == (20, 0)
    assert hub.stderr.count("ulimit -n") == 1
    await peers[0].close()
    await join(hub.url, "last")


def test_a_peer_that_can_open_no_stream_names_its_limit(coordinator, script):
    script(PEER, coordinator().url).expect("limit of 100 open files; raise ulimit -n")
