import re
import signal

from tests.support import http
from tests.support.waiting import until


def test_a_peer_trains_and_prints_its_score(cli, coordinator):
    server = coordinator(token="right")
    status, stdout, _ = cli("peer", server.url, "--name=a", "--token=right", "--epochs=1")
    assert status == 0
    assert re.search(r"held-out accuracy [\d.]+%, .* model hash \w+", stdout)
    [peer] = server.get("/peers")
    assert (peer["name"], peer["state"]) == ("a", "left")
    assert peer["contributions"] == server.stats()["committed_steps"] > 0


def test_a_waiting_peer_serves_its_stats_and_leaves_in_good_order_on_sigterm(command, coordinator):
    server = coordinator(start_peers=2)
    peer = command("peer", server.url, "--name=a", "--listen=127.0.0.1:0")
    assert http.get(peer.expect(r"listening on (\S+)")[1] + "/stats")["name"] == "a"
    peer.expect("starts once the run has its start_peers")
    peer.signal(signal.SIGTERM)
    assert peer.wait() == 143
    assert "Traceback" not in peer.stderr
    until(lambda: not server.stats()["members"])
    assert server.get("/peers")[0]["state"] == "left"


def test_a_peer_whose_coordinator_stops_says_so_and_exits_1(command, coordinator):
    server = coordinator(start_peers=2)
    peer = command("peer", server.url)
    peer.expect("starts once the run has its start_peers")
    server.stop()
    assert peer.wait() == 1
    assert re.search(r"^gradnet peer: .*the coordinator was stopped", peer.stderr, re.MULTILINE)
    assert "Traceback" not in peer.stderr
