"""The port that a peer opens by default serves only the run, and is never in the way."""

import errno
import socket
from urllib.parse import urlsplit

import pytest

from gradnet.protocol.planning import planner
from gradnet.settings.models import PeerConfig
from gradnet.transport import ports
from tests.sharded.conftest import site  # noqa: F401
from tests.sharded.test_reachability import TOKEN, status_of


async def test_it_is_on_loopback_for_a_coordinator_there_and_shows_nothing_to_strangers(site):  # noqa: F811
    peer = await (await site(token=TOKEN)).peer("a", listen="auto")
    assert urlsplit(peer.listen_url).hostname == "127.0.0.1"
    for path, status in (("/healthz", 401), ("/stats", 401), ("/v1/stream", 403)):
        assert await status_of(peer, path) == status
    assert await status_of(peer, "/stats", Authorization=f"Bearer {TOKEN}") == 200


async def test_without_a_token_it_shows_its_statistics_to_nobody(site):  # noqa: F811
    peer = await (await site(insecure=True)).peer("a", listen="auto", token=None, insecure=True)
    assert await status_of(peer, "/stats") == 401


@pytest.mark.parametrize(
    ("own_host", "settings", "opened"),
    [
        ("192.0.2.7", {"token": TOKEN}, True),
        ("192.0.2.7", {"token": TOKEN, "insecure": True}, True),
        ("192.0.2.7", {"insecure": True}, False),
        ("169.254.0.7", {"token": TOKEN}, False),
        (None, {"token": TOKEN}, False),
    ],
)
def test_beyond_loopback_it_needs_credentials_and_no_proxy(monkeypatch, own_host, settings, opened):
    monkeypatch.setattr(ports, "Server", lambda address, *rest, **keywords: address)
    config = PeerConfig(coordinator="http://192.0.2.1:7700", **settings)
    assert ports.automatic_server(config, own_host) == ((own_host, 0) if opened else None)


async def test_a_peer_that_gets_no_port_only_dials_out(site, monkeypatch, caplog):  # noqa: F811
    def refuse(*arguments, **keywords):
        raise OSError(errno.EMFILE, "Too many open files")

    site = await site()
    monkeypatch.setattr(socket, "create_server", refuse)
    peers = await site.join("ab", listen="auto")
    await site.step()
    assert [peer.listen_url for peer in peers] == [None, None]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


async def test_a_peer_without_room_for_all_contributors_gets_no_share(site, monkeypatch):  # noqa: F811
    monkeypatch.setattr(planner, "LARGE_GRADIENT_BYTES", 0)
    site = await site()
    await site.join("ab", listen="auto")
    await site.peer("c", listen="auto", max_connections=4)
    await site.step()
    assert site.shares().keys() == {"a", "b"}
