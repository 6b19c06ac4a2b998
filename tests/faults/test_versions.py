"""Releases that speak different versions of the protocol refuse each other, and both say why."""

import msgpack
import pytest

import gradnet
from gradnet.protocol import wire
from gradnet.protocol.messages import VERSION
from gradnet.reducer.dedicated import serve_as_reducer
from gradnet.settings.models import ReducerConfig
from tests.support.group import full
from tests.support.raw import RawPeer

COMPLAINT = (
    f"speaks protocol version {VERSION} and the coordinator version {VERSION + 1}; "
    "install the same gradnet on both"
)


@pytest.fixture
def upgrade(monkeypatch):
    """Has coordinators ask for the next version, while nodes go on saying this one."""
    return lambda: monkeypatch.setattr(wire, "VERSION", VERSION + 1)


def assert_logged_by_the_coordinator(caplog):
    (line,) = (r.getMessage() for r in caplog.records if "refused a connection" in r.getMessage())
    assert "127.0.0.1" in line
    assert COMPLAINT in line


def test_a_peer_is_refused(coordinator, upgrade, caplog):
    upgrade()
    with pytest.raises(gradnet.ProtocolError, match=f"a can't join: .*{COMPLAINT}"):
        gradnet.connect(coordinator().url, name="a")
    assert_logged_by_the_coordinator(caplog)


async def test_a_dedicated_reducer_is_refused(coordinator, upgrade, caplog):
    upgrade()
    config = ReducerConfig(coordinator=coordinator().url, listen="127.0.0.1:0")
    with pytest.raises(gradnet.ProtocolError, match=f"r can't join: .*{COMPLAINT}"):
        await serve_as_reducer(config, "r", print)
    assert_logged_by_the_coordinator(caplog)


def test_a_member_is_told_when_its_coordinator_returns_upgraded(coordinator, upgrade, tmp_path):
    hub = coordinator(state_dir=tmp_path)
    with gradnet.connect(hub.url) as peer:
        peer.aggregate(full(2, 1))
        hub.stop()
        upgrade()
        coordinator(state_dir=tmp_path, listen=hub.url.removeprefix("http://"))
        with pytest.raises(gradnet.ProtocolError, match=COMPLAINT):
            peer.aggregate(full(2, 1))


async def test_the_refusal_has_the_form_that_every_release_understands(coordinator):
    async with RawPeer(coordinator().url) as raw:
        await raw.send_frame(msgpack.packb(["Hello", {"version": 1, "name": ["another", "form"]}]))
        refusal = await raw.expect("Dismissed")
    assert refusal["code"] == "protocol"
    assert "version 1 " in refusal["reason"]


def test_a_refusal_without_a_check_is_understood_as_the_first_message_alone():
    refusal = msgpack.packb(["Dismissed", {"code": "protocol", "reason": "another version"}])
    decoder = wire.Decoder()
    assert decoder.unseal(refusal).reason == "another version"
    with pytest.raises(wire.DamagedError):
        decoder.unseal(refusal)
