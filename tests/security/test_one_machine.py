"""Several users of one machine. Each has a folder of their own, which the others can't read."""

import os
import sys

import pytest

import gradnet
from gradnet.settings.values import Address
from gradnet.transport.user_folder import home, is_own, local_token
from tests.support import http
from tests.support.group import STREAMED, full
from tests.support.relay import Relay

ONE_STEP = "import gradnet; print('result', gradnet.connect().aggregate(2.0).gradients)"


def test_another_user_may_watch_but_not_join(coordinator, command, become):
    become("ann")
    hub = coordinator()
    become("bob")
    with pytest.raises(gradnet.AuthenticationError, match="needs a token"):
        gradnet.connect(hub.url)
    for token in (None, local_token()):
        assert http.request(hub.url + "/v1/control", token)[0] == 401
    assert command("stats", hub.url).wait() == 0
    assert hub.get("/peers") == []


def test_another_user_cannot_join_a_launch(command, become):
    become("ann")
    worker = f"import time; {ONE_STEP}; time.sleep(60)"
    launch = command("launch", "-n1", "--", sys.executable, "-c", worker)
    launch.expect("result 2.0")
    become("bob")
    with pytest.raises(gradnet.AuthenticationError, match="needs a token"):
        gradnet.connect(launch.expect(r"listening on (\S+)")[1])


@pytest.mark.parametrize("token", [None, "a-secret-of-this-run"])
def test_a_port_that_is_not_known_to_be_the_users_gets_only_tls(coordinator, stopped_later, token):
    tunnel = stopped_later(Relay(coordinator(token=token).url, upgrades=True))
    tunnel.claim.close()
    with gradnet.connect(tunnel.url, token=token) as peer:
        assert (peer.aggregate(full(STREAMED, 2)).gradients == 2).all()
    assert tunnel.requests == []  # It could read none.


def test_a_port_is_the_users_only_while_the_coordinator_lives(daemon, coordinator):
    killed, stopped = daemon(), coordinator()
    addresses = [Address("127.0.0.1", int(hub.url.rpartition(":")[2])) for hub in (killed, stopped)]
    assert all(map(is_own, addresses))
    assert not is_own(addresses[0]._replace(host="::1"))
    killed.stop()
    stopped.stop()
    assert not any(map(is_own, addresses))


async def test_a_port_that_changes_hands_is_sent_nothing_more(coordinator, stopped_later):
    proxy = stopped_later(Relay(coordinator().url, upgrades=True))
    async with gradnet.connect_async(proxy.url) as peer:
        before = list(proxy.requests)
        proxy.claim.close()  # As if the coordinator had died, and the peer had yet to notice.
        with pytest.raises(gradnet.TransferError, match="it has ended"):
            await peer.aggregate(full(STREAMED, 2))
    assert proxy.requests == before


@pytest.fixture
def homeless(monkeypatch, tmp_path):
    """As in a container. Gives the folder that gradnet should use instead."""
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", "/dev/null")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / f"gradnet-{os.getuid()}"


def test_without_a_home_a_private_temporary_folder_serves(homeless, coordinator):
    gradnet.connect(coordinator().url).close()
    assert (home(), homeless.stat().st_mode & 0o777) == (homeless, 0o700)


def test_a_folder_that_others_can_write_to_is_not_used(homeless, coordinator):
    homeless.mkdir()
    homeless.chmod(0o777)
    with pytest.raises(gradnet.ConfigError, match=r"GRADNET_HOME.*GRADNET_TOKEN"):
        coordinator()
    gradnet.connect(coordinator(token="given").url, token="given").close()
    assert list(homeless.iterdir()) == []


def test_processes_that_start_together_agree_on_one_token(script, become):
    become("ann")
    source = "from gradnet.transport.user_folder import *; input('ready\\n'); print(local_token())"
    processes = [script(source) for _ in range(3)]
    for process in processes:
        process.expect("ready")
    for process in processes:
        process.tell()
    assert {process.expect(r"\w{32}")[0] for process in processes} == {local_token()}
