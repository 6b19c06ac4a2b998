import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradnet
from tests.support.waiting import PATIENCE, until


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda n: n.name)
def test_a_stop_signal_ends_the_coordinator_and_tells_the_peers(daemon, number):
    # No timer can end the step within the test's patience; only the signal can.
    server = daemon(timeout="1h", heartbeat_timeout="1h")
    with (
        ThreadPoolExecutor() as pool,
        gradnet.connect(server.url, name="waiting") as waiting,
        gradnet.connect(server.url, name="computing") as computing,
    ):
        call = pool.submit(waiting.aggregate, np.ones(2))
        until(lambda: server.stats()["pending_steps"])
        server.signal(number)
        assert server.wait() == 0
        with pytest.raises(gradnet.DisconnectedError, match="the coordinator was stopped"):
            call.result(PATIENCE)
        with pytest.raises(gradnet.DisconnectedError, match="the coordinator was stopped"):
            computing.aggregate(np.ones(2))
    assert re.fullmatch(r"listening on http://127\.0\.0\.1:[1-9]\d*\n", server.stdout)
    assert "Traceback" not in server.stderr


def test_a_frozen_peer_does_not_keep_the_coordinator_from_ending(daemon, script):
    server = daemon(heartbeat_timeout="1h")
    source = "import gradnet, sys; peer = gradnet.connect(sys.argv[1]); print('joined'); input()"
    peer = script(source, server.url)
    peer.expect("joined")
    peer.signal(signal.SIGSTOP)
    server.signal(signal.SIGTERM)
    assert server.wait() == 0
