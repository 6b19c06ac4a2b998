"""Leases, findings and states that could cost far more than their size, or crash a reader."""

import msgpack
import numpy as np
import pytest

from gradnet.errors import StateError
from gradnet.protocol import messages as m
from gradnet.protocol.fields import DataSet
from gradnet.protocol.wire import Decoder, Encoder
from gradnet.tensors.state import unpack_state
from tests.protocol.network_scene import NetworkScene
from tests.protocol.scene import Scene

MANY = 100_000


def borrowing(size):
    scene = Scene("a", "b")
    scene.say("a", m.LeaseRequest(DataSet(10**6, 0), size))
    return scene


def test_many_leases_are_replaced_without_quadratic_work():
    scene = borrowing(MANY)
    scene.hand_in("a", leases=tuple((n, n + 1) for n in range(MANY)), lease_size=1)
    scene.hand_in("b")
    assert scene.last("a", m.LeaseGrant).leases == tuple((n, n + 1) for n in range(MANY, 2 * MANY))


def test_a_contribution_that_would_shred_the_epoch_is_left_out():
    scene = borrowing(1)
    scene.hand_in("a", leases=tuple((2 * n, 2 * n + 1) for n in range(MANY)))
    scene.hand_in("b")
    assert (scene.results("b"), scene.last("b").data_position.todo) == (["b"], ((0, 10**6),))


def test_a_peer_that_shreds_its_leases_loses_them():
    scene = borrowing(10**6)
    for first in (0, 2 * MANY):
        scene.say("a", m.Release(tuple((first + 2 * n, first + 2 * n + 1) for n in range(MANY))))
    scene.say("b", m.LeaseRequest(DataSet(10**6, 0), 10**6))
    assert scene.last("b", m.LeaseGrant).leases == ((0, 10**6),)


def test_a_plan_can_be_sent_whatever_a_probe_has_found():
    class Boasting(NetworkScene):
        def _find(self, *question):
            return super()._find(*question)._replace(round_trip=1e300, rate=1e300)

    scene = Boasting(listening="abc")
    scene.begin("a", "b", "c")
    assert Decoder().decode(Encoder().encode(scene.plan)) == scene.plan


@pytest.mark.parametrize(
    ("header", "words"),
    [
        (msgpack.packb([None, [["<f4", ["text", 2**40]]]]), "impossible shape"),
        (msgpack.packb([None, [["<f4", [-1]]]]), "impossible shape"),
        (msgpack.packb([["list", [["scalar", 0]] * 2], [["|S64", []]]]), "malformed"),
        (b"\x92\xdd\x10\0\0\0" + bytes(MANY), "keep long lists as arrays"),
        (b"\x91" * MANY + b"\0", "nested too deep"),
        (msgpack.packb([["scalar", 0], [["<U1", []]]]), "not Unicode"),
    ],
    ids=["text times a number", "negative side", "one array twice", "values", "nesting", "letter"],
)
def test_a_state_that_is_made_to_harm_its_reader_is_refused(header, words):
    packed = len(header).to_bytes(8, "little") + header + b"\xff" * 256
    with pytest.raises(StateError, match=words):
        unpack_state(np.frombuffer(packed, np.uint8))
