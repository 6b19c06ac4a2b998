"""A coordinator that other machines can reach, with real commands in a network namespace."""

import json
import sys

import pytest

from tests.security.wire import HOST, PEER, VALUE, invitation_of, make_a_step
from tests.support.processes import program

TOKEN, MONITOR = "a-secret-of-this-run", "only-good-to-watch"
ONE_STEP = ["--", sys.executable, "-c", PEER.replace("sys.stdin", "'1'")]
PUBLIC = ["coordinator", "--listen=0.0.0.0:7700"]


def curl(network, *words):
    """The status, and where it redirects."""
    report = ["--output", "/dev/null", "--write-out", "%{http_code}%{redirect_url}"]
    process = network.run(program("curl"), "--silent", "--insecure", *report, *words)
    process.wait()
    return process.stdout


def test_the_invitation_is_all_that_any_command_needs(network):
    wire = network.capture()
    hub = network.gradnet(*PUBLIC)
    invitation = invitation_of(hub)
    assert hub.stdout == f"listening on https://0.0.0.0:7700\ninvitation {invitation}\n"
    assert invitation.startswith(f"gradnet://{HOST}:7700/")
    friend = {"user": "friend", "coordinator": invitation}
    reducer = network.gradnet("reducer", bandwidth="10Gbit", **friend)
    reducer.expect("listening on https://0.0.0.0")
    launch = network.gradnet("launch", "-n1", *ONE_STEP, **friend)
    assert launch.wait() == 0, launch.output
    stats = network.gradnet("stats", "--json", **friend)
    assert stats.wait() == 0, stats.output
    report = json.loads(stats.stdout)
    assert (report["committed_steps"], report["plan"]["unreachable"]) == (1, [])

    token, packets = invitation.split(".")[-3], wire()
    assert len(packets) > 100_000
    assert token.encode() not in packets
    assert VALUE not in packets
    assert token not in hub.stderr + reducer.output + launch.output + stats.output


@pytest.mark.parametrize("insecure", ["", "true"], ids=["default", "insecure"])
def test_a_token_alone_encrypts_and_outlives_a_restart_with_no_file(network, insecure):
    wire, given = network.capture(), {"token": TOKEN, "insecure": insecure}
    hub = network.gradnet(*PUBLIC, "--min-peers=2", **given)
    peers = [
        network.peer(coordinator=url, listen="0.0.0.0:0", **given)
        for url in (f"http://{HOST}:7700", HOST)
    ]
    make_a_step(peers)
    hub.stop()
    network.gradnet(*PUBLIC, "--min-peers=2", user="afresh", **given)
    make_a_step(peers, 2)
    packets = wire()
    assert (TOKEN.encode() in packets, VALUE in packets) == (bool(insecure),) * 2
    assert TOKEN not in hub.output
    assert "invitation" not in hub.stdout
    assert not list(network.folder.glob("*/coordinator-*/*"))


def test_a_peers_default_port_is_encrypted_and_a_run_without_a_token_has_none(network):
    source = "import gradnet\nwith gradnet.connect() as peer: print(peer.listen_url)"
    invitation = invitation_of(network.gradnet(*PUBLIC))
    network.gradnet("coordinator", "--listen=0.0.0.0:7800", "--insecure")
    invited = network.run(sys.executable, "-c", source, coordinator=invitation)
    anyone = network.run(sys.executable, "-c", source, coordinator=f"{HOST}:7800", insecure="true")
    assert (invited.wait(), anyone.wait()) == (0, 0)
    assert invited.stdout.startswith(f"https://{HOST}:")
    assert anyone.stdout == "None\n"


def test_insecure_on_one_side_gives_no_clear_text(network):
    wire = network.capture()
    network.gradnet(*PUBLIC, token=TOKEN)
    network.gradnet("coordinator", "--listen=0.0.0.0:7800", "--insecure", token=TOKEN)
    refused = network.peer(coordinator=HOST, token=TOKEN, insecure="true")
    make_a_step([network.peer(coordinator=f"{HOST}:7800", token=TOKEN)])
    refused.expect("AuthenticationError: .* insecure on both sides")
    packets = wire()
    assert TOKEN.encode() not in packets
    assert VALUE not in packets


def test_probes_monitors_and_browsers_are_served(network):
    network.gradnet(*PUBLIC, token=TOKEN, monitor_token=MONITOR).expect("listening on")
    bearer = ["--header", f"Authorization: Bearer {MONITOR}"]
    assert curl(network, f"http://{HOST}:7700/healthz") == "200"
    assert curl(network, f"http://{HOST}:7700/") == f"307https://{HOST}:7700/"
    assert curl(network, f"http://{HOST}:7700/stats", *bearer) == "403"
    for url in (f"https://{HOST}:7700/metrics", "http://127.0.0.1:7700/stats"):
        assert (curl(network, url), curl(network, url, *bearer)) == ("401", "200")
    stats = network.gradnet("stats", HOST, user="watcher", token=MONITOR)
    assert stats.wait() == 0, stats.output


def test_the_owners_programs_need_nothing_but_only_on_loopback(network):
    invitation_of(network.gradnet(*PUBLIC))
    make_a_step([network.peer(user="owner", listen="0.0.0.0:7701")])
    assert network.gradnet("stats").wait() == 0
    local = json.loads((network.folder / "owner/local-token.json").read_text())["token"]
    bearer = ["--header", f"Authorization: Bearer {local}"]
    assert curl(network, f"https://{HOST}:7700/stats", *bearer) == "401"
    assert curl(network, f"https://{HOST}:7701/stats") == "401"


@pytest.mark.parametrize("listen", ["0.0.0.0:7700", f"{HOST}:7700"])
def test_launch_invites_others_to_its_workers(network, listen):
    launch = network.gradnet("launch", "-n1", f"--listen={listen}", "--start-peers=2", *ONE_STEP)
    network.peer(coordinator=invitation_of(launch)).tell()
    assert launch.wait() == 0, launch.output
    assert "step 1 of 2" in launch.stdout
    assert "gradnet://" not in launch.stderr


def test_the_address_of_the_default_route_is_preferred(network):
    network.namespace.add_address("10.9.1.1", "eth1")
    network.namespace.ip("route add default via 10.9.1.2")
    hub = network.gradnet(*PUBLIC)
    assert invitation_of(hub).startswith("gradnet://10.9.1.1:7700/")
    hub.expect("only this network can reach.*--advertise")
