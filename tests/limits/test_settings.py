"""An honest caller that is over a limit is told which, and raising it is the whole cure."""

import asyncio

import numpy as np
import pytest

import gradnet
from gradnet.peer.arguments import check_aggregate, check_connect
from gradnet.peer.calls import Calls
from gradnet.peer.options import peer_config
from gradnet.settings.models import CoordinatorConfig
from gradnet.tensors.framing import framing_of
from tests.protocol.scene import layout_of
from tests.resilience.learners import Model
from tests.support.group import begin, full

LONG_NAMES = {f"{number:01000}": full(1, 1) for number in range(1100)}


@pytest.mark.parametrize(
    ("settings", "gradients"),
    [
        ({"max_tensors": 2}, [full(1, 1)] * 3),
        ({"max_gradient_bytes": "1KiB"}, full(257, 1)),
        ({"max_gradient_bytes": "1KiB", "compression": "topk:0.01"}, full(257, 1)),
        ({"max_message_bytes": "1MiB"}, LONG_NAMES),
    ],
    ids=["tensors", "bytes", "compressed", "message"],
)
async def test_a_gradient_over_a_limit_is_refused_and_its_peer_stays(group, settings, gradients):
    hub, a = await group("a", **settings)
    with pytest.raises(gradnet.GradientError, match=next(iter(settings))):
        await a.aggregate(gradients)
    assert (await a.aggregate([full(128, 1)] * 2)).contributors == ["a"]  # Just within them.
    assert (hub.stats()["total_steps"], hub.stats()["lost_peers"]) == (1, 0)


async def test_more_tensors_than_the_default_need_only_the_coordinators_setting(group):
    _, a = await group("a", max_tensors=100_002, heartbeat_timeout="1m")
    result = await a.aggregate([full(1, 3), *[None] * 100_001])
    assert (len(result.gradients), result.gradients[0]) == (100_002, 3)


async def test_a_longer_message_than_the_default_needs_only_the_coordinators_setting(group):
    _, a = await group("a", max_message_bytes="80MiB", heartbeat_timeout="1m")
    note = bytes(70 * 2**20)  # As the PyTorch adapter sends a model's integer buffers.
    result = await a._calls.aggregate(check_aggregate(1.0, 1, None, (), None)._replace(note=note))
    assert len(result._note) == len(note)


def test_the_message_limit_makes_room_for_the_other_limits():
    assert CoordinatorConfig().max_message_bytes == 32 * 2**20
    assert CoordinatorConfig(max_gradient_bytes="1TiB").max_message_bytes == 512 * 2**20
    assert CoordinatorConfig(max_tensors=10**6).max_message_bytes == 320 * 10**6


@pytest.mark.parametrize(
    ("key", "value"),
    [("max_tensors", 10**6 + 1), ("max_gradient_bytes", "2TiB"), ("max_message_bytes", "2GiB")],
)
def test_no_limit_can_be_set_above_what_peers_accept(key, value):
    with pytest.raises(gradnet.ConfigError, match=key):
        CoordinatorConfig(**{key: value})


async def test_a_hello_over_the_limit_fails_connect_at_once(coordinator):
    hub = coordinator(max_message_bytes="1MiB")
    joining = check_connect(peer_config(hub.url, connect_timeout="1h"), profile=bytes(2**22))
    with pytest.raises(gradnet.ProtocolError, match="max_message_bytes"):
        await Calls.join(joining)  # As `gradnet peer` does, with the summary of its data.


async def test_a_state_over_the_limit_is_an_error_for_the_joiner_alone(coordinator, join):
    hub = coordinator(max_state_bytes="1KiB")
    a = await join(hub.url, "a", state=Model(4, ballast=2000))
    await a.aggregate(np.ones(4))
    joiner = await join(hub.url, "j", state=Model(4))
    call = begin(joiner, np.ones(4))
    while not call.done():
        await a.aggregate(np.ones(4))
        await asyncio.sleep(0)
    with pytest.raises(gradnet.OutOfStepError, match="max_state_bytes is 1024"):
        await call
    assert (await a.aggregate(np.ones(4))).contributors == ["a"]


def test_a_compressed_layout_of_empty_tensors_has_no_bytes():
    assert framing_of(layout_of(w=(0, 3)), "int8").nbytes == 0


async def test_nesting_and_names_are_bounded_by_the_coordinators_settings(coordinator, join):
    deep = {"é" * 2000: np.ones(1)}  # The limit counts characters, not bytes.
    for _ in range(39):
        deep = [deep]
    roomy = await join(coordinator(max_nesting=40, max_name_length=2000).url, "a")
    assert (await roomy.aggregate(deep)).included
    url = coordinator(max_nesting=2, max_name_length=5).url
    with pytest.raises(gradnet.ProtocolError, match=r"6 characters.*max_name_length is 5"):
        await join(url, "abcdef")
    peer = await join(url, "abcde")
    with pytest.raises(gradnet.GradientError, match=r"3 deep.*max_nesting is 2"):
        await peer.aggregate([[[1.0]]])
    with pytest.raises(gradnet.GradientError, match="max_name_length is 5"):
        await peer.aggregate({"abcdef": 1.0})
    assert (await peer.aggregate([[1.0]])).included
