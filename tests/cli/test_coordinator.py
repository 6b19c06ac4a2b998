import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gradnet
from tests.support.waiting import WAIT_SECONDS, until


def test_a_stop_signal_and_the_same_command_only_delay_the_peers(daemon):
    # No timer can end the step before the test times out. Only the signal can.
    server = daemon(timeout="1h", heartbeat_timeout="1h")
    with (
        ThreadPoolExecutor() as pool,
        gradnet.connect(server.url, name="waiting") as waiting,
        gradnet.connect(server.url, name="computing") as computing,
    ):
        first = pool.submit(waiting.aggregate, np.ones(2))
        assert computing.aggregate(np.ones(2)).digest == first.result(WAIT_SECONDS).digest
        call = pool.submit(waiting.aggregate, np.ones(2))
        until(lambda: server.stats()["pending_steps"])
        server.signal(signal.SIGINT)
        assert server.wait() == 0
        daemon(listen=server.url.removeprefix("http://"), timeout="1h", heartbeat_timeout="1h")
        for result in (computing.aggregate(np.full(2, 3.0)), call.result(WAIT_SECONDS)):
            assert (result.step, list(result.gradients)) == (2, [2, 2])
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


def test_a_peer_from_elsewhere_outlasts_a_launch_that_is_stopped(command, daemon):
    source = "import gradnet, time; peer = gradnet.connect(); print('joined'); time.sleep(600)"
    words = ["-n", 1, "--listen", "127.0.0.1:0", "--timeout", "1s", "--start-peers", 1]
    launch = command("launch", *words, "--", sys.executable, "-c", source)
    launch.expect(r"worker-1\] joined")
    url = launch.expect(r"listening on (\S+)")[1]
    with gradnet.connect(url) as outsider:
        outsider.aggregate(np.ones(2))
        launch.signal(signal.SIGTERM)
        assert launch.wait() == 128 + signal.SIGTERM
        daemon(listen=url.removeprefix("http://"), heartbeat_timeout=1)
        assert outsider.aggregate(np.ones(2)).step == 2
