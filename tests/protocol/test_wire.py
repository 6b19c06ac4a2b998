"""Messages survive the wire, and whatever else arrives raises `ProtocolError` and nothing else."""

import contextlib
import math
from dataclasses import replace
from typing import get_args

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradnet.errors import ProtocolError
from gradnet.protocol import messages as m
from gradnet.protocol.fields import (
    MAX_SCALARS,
    MAX_TEXT,
    AverageId,
    Contact,
    DataPosition,
    DataSet,
    Finding,
    Pace,
    Position,
    Route,
    Share,
    Sketch,
    Stream,
    Streaming,
)
from gradnet.protocol.jobs import Job
from gradnet.protocol.wire import Decoder, Encoder
from gradnet.tensors.layout import Layout, TensorSpec
from gradnet.tensors.rules import Rule
from tests.protocol.scene import LARGE

LAYOUT = Layout(
    [
        TensorSpec(("layers", 0, "é"), "dld", "bfloat16", (2, 3)),
        TensorSpec(("layers", 1), "dl", None, ()),
        TensorSpec((-7,), "d", "float64", ()),
    ]
)
DATA_SET, LEASES = DataSet(9, 1), ((0, 2), (4, 5))
POSITION = Position(1, "d", DataPosition(DATA_SET, LEASES, 1))
CONTRIBUTE = m.Contribute(
    *(2, "abc", 0.5, LAYOUT, bytes(20), {"loss": math.inf}, Sketch(1, 2, b"3"), LEASES, 2, 7),
    pace=Pace(1.5, 1.0, 8, Streaming(32, 4, 2)),
)
COMMIT = m.Commit(
    1, 0, ("a", "b"), 2.0, math.inf, 1.0, False, 2**64 - 1, "", "d", LAYOUT, {"x": 1.0}
)
JOB = Job("job-1", True, (("the script", "train.py"),))
MESSAGES = [
    m.Hello("añ a", "latest"),
    m.Hello("a", 7, ranks=4),
    CONTRIBUTE,
    m.Downloaded(1, 2, 3),
    m.Interrupted(1, 2, "reset"),
    m.CaughtUp(0),
    m.Leave(),
    m.Heartbeat(2**40),
    m.Welcome("run", "channel-_", 0, "", 3, 1.0, 5.0),
    m.Plan(1, 1, LAYOUT, (Share(0, 0, 1), Share(3, 1, 2, 4)), "topk:0.01", 0.5),
    m.Hello("r", contact=Contact(("::1", 7700), 1e6), dedicated_reducer=True),
    m.Probe(1, (Route(0), Route(3, ("host",), 80, "2-ticket", "proof")), 2.0, 0.2),
    m.Probed(1, (Finding(0, "refused"), Finding(3, None, 0.01, 1e6))),
    m.Assign(1, 1, LAYOUT, Share(3, 0, 1), (2, 3), Rule((1.0, 0.5), 1.5), "int8"),
    m.ShareReduced(1, 1, 2**64 - 1, ((0, bytes(16)),)),
    m.ShareFailed(1, 1, (2,), None),
    m.UploadProgress(1, 1, 0.5, (100, 0), (3,)),
    m.UploadComplete(1, 1, 2),
    m.UploadShare(1, 1),
    m.Call(1, 2, Route(2, ("",), 80, "3-ticket", "proof")),
    m.Intent(1, 2, 8.0, LAYOUT, (1, 0), "phase"),
    m.Recall(1, 2, 2**64 - 1),
    m.Unassign(1, 1),
    m.ValidTickets((2, 3), 4),
    replace(COMMIT, data_position=POSITION.data, bystanders=("c",), instances=("1", "2")),
    m.Hello("a", position=POSITION, commit=COMMIT, contributed_to=("run",), leases=LEASES),
    m.Welcome("run", "channel", 0, "", 1, 1.0, 5.0, POSITION.data, COMMIT, leases=LEASES),
    m.Hello("a", job=JOB, lineage=(("run", 1),)),
    m.Welcome(
        "next", "channel", 0, "", 0, 1.0, 5.0, job=JOB, lineage=(("next", 1),), other_members="b"
    ),
    m.Heartbeat(0, True, 7),
    m.Dismissed("start_over", "why"),
    m.JoinPending("why", 5.0),
    m.Profiles({"a": b"profile"}),
    m.Away(),
    m.Accumulated(1, 2.0, 3),
    m.GroupWeight(1, 2.0, 3, True),
    m.LeaseRequest(DATA_SET, 2),
    m.LeaseGrant(LEASES),
    m.Release(LEASES, True, True),
    m.LeaseRequest(Stream(3, 1, "f"), 2),
    m.LeasesRevoked(),
    m.Resync(True, 3),
    m.NeedState(),
    m.SnapshotRequest(1),
    m.Snapshot(1, POSITION, 8, 2**64 - 1),
    m.Following(2, None),
    m.TransferBroke(1, "why"),
    m.CaughtUpAck(),
    m.Refused(1, "layout", "why"),
    m.Notice("text", True),
    m.Dismissed("stopped", "why"),
    m.Average(AverageId(1, 0), {"loss": math.inf}, 2.0),
    m.Averaged(AverageId(1, 0), {"loss": 0.5}),
    m.Hello("a", leader=True, averaged=m.Averaged(AverageId(1, 0), {"loss": 0.5})),
    m.Leader(True),
    m.Leave(3),
    m.Stay(),
    m.StateOffer(2),
    m.Served(),
]
junk = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=3)
    | st.binary(max_size=3)
    | st.sampled_from([msgpack.ExtType(1, b"x"), msgpack.Timestamp(1)]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def decode(data):
    return Decoder().decode(data)


def altered(message, **fields):
    kind, original = msgpack.unpackb(Encoder().encode(message))
    return msgpack.packb([kind, original | fields])


def slots(node):
    """Every (container, key) within `node`."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key])


def assert_refused_or_sound(data):
    with contextlib.suppress(ProtocolError):
        assert type(decode(data)) in get_args(m.Message)


def test_every_kind_of_message_survives_a_round_trip():
    assert {type(message) for message in MESSAGES} == set(get_args(m.Message))
    encoder, decoder = Encoder(), Decoder()
    assert [decoder.decode(encoder.encode(message)) for message in MESSAGES] == MESSAGES


def test_a_layout_travels_only_when_it_changes():
    messages = [replace(CONTRIBUTE, layout=layout) for layout in (LAYOUT, LAYOUT, LARGE, LAYOUT)]
    encoded = list(map(Encoder().encode, messages))
    assert [b"layers" in data for data in encoded] == [True, False, False, True]
    assert list(map(Decoder().decode, encoded)) == messages
    with pytest.raises(ProtocolError, match="layout"):
        decode(encoded[1])


def test_a_message_cut_anywhere_or_run_on_is_refused():
    for message in MESSAGES:
        data = Encoder().encode(message)
        for damaged in [*(data[:length] for length in range(len(data))), data + b"\0"]:
            with pytest.raises(ProtocolError, match="malformed"):
                decode(damaged)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("weight", bad) for bad in (-1.0, math.nan, math.inf, "1", None, True)),
        *(("step", bad) for bad in (0, -1, 1.0, "1", True, 2**63)),
        ("previous", "a\n"),
        ("data", "text"),
        ("leases", [[2, 2]]),
        ("scalars", {"": 1.0}),
        ("scalars", {str(n): 1.0 for n in range(MAX_SCALARS + 1)}),
    ],
)
def test_a_bad_field_is_refused_by_name(field, value):
    with pytest.raises(ProtocolError, match=f"malformed Contribute: {field}"):
        decode(altered(CONTRIBUTE, **{field: value}))


@pytest.mark.parametrize(
    "layout",
    [
        [],
        [[["w"], "d", "int32", [1]]],
        [[["w"], "d", "object", [1]]],
        [[["w"], "d", "float32", [-1]]],
        [[["w"], "d", "float32", [1] * 65]],
        [[["w"], "d", "float32", [2**62, 2**62]]],
        [[["w"], "d", "float32", [0, 2**62]]],
        [[["w"], "dd", "float32", [1]]],
        [[["w"], "x", "float32", [1]]],
        [[["w"] * 129, "d" * 129, "float32", [1]]],
        [[["w"], "d", "float32", [1]], [["w"], "d", "float16", [1]]],
        [[["w"], "d", "float32", [1]], [["w", 0], "dl", "float32", [1]]],
    ],
)
def test_an_impossible_layout_is_refused(layout):
    with pytest.raises(ProtocolError):
        decode(altered(CONTRIBUTE, layout=layout))


def test_another_version_is_named_even_if_its_hello_has_other_fields():
    with pytest.raises(ProtocolError, match=f"version 99 and the coordinator version {m.VERSION}"):
        decode(msgpack.packb(["Hello", {"version": 99, "name": ["new"]}]))


def test_an_unknown_message_is_named():
    with pytest.raises(ProtocolError, match="unknown message 'Exec'"):
        decode(msgpack.packb(["Exec", {}]))


@pytest.mark.parametrize("field", ["version", "name"])
@pytest.mark.parametrize("depth", [1000, 100_000])
def test_deep_nesting_is_refused(field, depth):
    data = altered(m.Hello("a"), **{field: "HERE"})
    with pytest.raises(ProtocolError):
        decode(data.replace(msgpack.packb("HERE"), b"\x91" * depth + b"\0"))


def test_text_for_logs_is_bounded_and_holds_no_control_characters():
    notice = decode(Encoder().encode(m.Notice("a\x1b[2J\n\ud800" + "x" * 10_000, False)))
    assert notice.text == "a?[2J??".ljust(MAX_TEXT, "x")


@settings(max_examples=300)
@given(st.sampled_from(MESSAGES), st.integers(0, 1000), junk)
def test_any_value_in_any_place_gives_a_message_or_a_protocol_error(message, position, value):
    raw = msgpack.unpackb(Encoder().encode(message))
    places = list(slots(raw))
    container, key = places[position % len(places)]
    container[key] = value
    assert_refused_or_sound(msgpack.packb(raw))


def test_any_changed_byte_gives_a_message_or_a_protocol_error():
    for message in MESSAGES:
        data = Encoder().encode(message)
        for position in range(len(data)):
            for byte in b"\x00\x7f\x81\x91\xa1\xc0\xc1\xc3\xc4\xc7\xcb\xd4\xd6\xdd\xdf\xff":
                assert_refused_or_sound(data[:position] + bytes([byte]) + data[position + 1 :])


def test_a_field_that_a_later_release_adds_is_passed_over():
    assert [decode(altered(message, new=1)) for message in MESSAGES] == MESSAGES
