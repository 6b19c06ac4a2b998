"""Large fields travel only when they change, and what refers to no known value is refused."""

from dataclasses import replace

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradnet.errors import ProtocolError
from gradnet.protocol import messages as m
from gradnet.protocol.fields import DataPosition, DataSet, Share
from gradnet.protocol.recurring import RECURRING, SLOTS
from gradnet.protocol.wire import Decoder, Encoder
from gradnet.tensors.rules import Rule
from tests.protocol.scene import layout_of
from tests.protocol.test_wire import COMMIT, CONTRIBUTE, LAYOUT, altered, decode

INTENT = m.Intent(1, 1, 1.0, LAYOUT, (0,))
PLAN = m.Plan(1, 1, LAYOUT, (Share(0, 0, 1),))
ASSIGN = m.Assign(1, 1, LAYOUT, Share(0, 0, 1), (1,), Rule((1.0,), 1.0))
FIELDS = [
    *((each, "layout", lambda n: layout_of(w=(n,))) for each in (CONTRIBUTE, INTENT, PLAN, ASSIGN)),
    *((each, "order", lambda n: (n, 0)) for each in (INTENT, PLAN, ASSIGN)),
    (PLAN, "shares", lambda n: (Share(n, 0, 1),)),
    (ASSIGN, "contributors", lambda n: (n, 0)),
    (ASSIGN, "rule", lambda n: Rule((1.0, 0.5), n + 1.0, Rule((1.0, 1.0), 2.0))),
    (COMMIT, "layout", lambda n: layout_of(w=(n,))),
    *(
        (COMMIT, name, lambda n: ("a", str(n)))
        for name in ("contributors", "bystanders", "instances")
    ),
    (COMMIT, "data_position", lambda n: DataPosition(DataSet(99, 0), ((n, 99),))),
]
"""A message, one of its fields, and a function that makes that field's n-th value anew."""
every_field = pytest.mark.parametrize(
    ("message", "name", "value"), FIELDS, ids=[f"{type(a).__name__}.{b}" for a, b, _ in FIELDS]
)


def in_full(frame, name):
    return not isinstance(msgpack.unpackb(frame)[1][name], int)


def test_every_recurring_field_is_tested():
    recurring = {(kind, field.name) for kind, fields in RECURRING.items() for field in fields}
    assert {(type(message), name) for message, name, _ in FIELDS} == recurring


@every_field
def test_an_equal_value_is_not_sent_again_and_is_decoded_as_the_same_object(message, name, value):
    messages = [replace(message, **{name: value(n)}) for n in (1, 1, 2, 2)]
    frames = list(map(Encoder().encode, messages))
    assert [in_full(frame, name) for frame in frames] == [True, False, True, False]
    decoded = list(map(Decoder().decode, frames))
    assert decoded == messages
    assert getattr(decoded[0], name) is getattr(decoded[1], name)


@every_field
def test_each_connection_gets_a_shared_value_once(message, name, value):
    message, encoders = replace(message, **{name: value(1)}), [Encoder(), Encoder()]
    sent = [in_full(encoder.encode(message), name) for encoder in encoders * 2]
    assert sent == [True, True, False, False]


@pytest.mark.parametrize("phases", range(2, SLOTS + 1))
def test_the_layouts_of_alternating_phases_are_soon_sent_no_more(phases):
    messages = [replace(PLAN, layout=layout_of(w=(n,))) for n in range(phases)] * 4
    frames = list(map(Encoder().encode, messages))
    assert not any(in_full(frame, "layout") for frame in frames[2 * phases :])
    assert list(map(Decoder().decode, frames)) == messages


def test_the_receiver_holds_only_the_last_of_values_that_never_come_back():
    encoder, decoder = Encoder(), Decoder()
    for n in range(20):
        decoder.decode(encoder.encode(replace(INTENT, order=(n,))))
    assert decoder.decode(altered(INTENT, order=0)).order == (19,)
    for slot in range(1, SLOTS):
        with pytest.raises(ProtocolError, match=f"slot {slot} is empty"):
            decoder.decode(altered(INTENT, order=slot))


@given(st.lists(st.tuples(st.sampled_from(FIELDS), st.integers(1, 2 * SLOTS)), min_size=20))
def test_any_series_of_values_arrives_as_it_was_sent(series):
    messages = [replace(message, **{name: value(n)}) for (message, name, value), n in series]
    assert list(map(Decoder().unseal, map(Encoder().seal, messages))) == messages


@every_field
def test_a_slot_that_is_empty_or_impossible_is_refused(message, name, value):
    good = msgpack.unpackb(Encoder().encode(replace(message, **{name: value(1)})))[1][name]
    outside = ({"slot": slot, "value": good} for slot in (-1, SLOTS, "1", None))
    for bad in (0, 1, -1, 2**64 - 1, True, 0.0, *outside, {"slot": 1}, {"slot": 1, "value": 0}):
        with pytest.raises(ProtocolError, match="malformed"):
            decode(altered(message, **{name: bad}))


@every_field
def test_a_value_that_is_refused_fills_no_slot(message, name, value):
    decoder = Decoder()
    for bad in ([[]], 0, {"slot": 1, "value": [[]]}, 1):
        with pytest.raises(ProtocolError, match="malformed"):
            decoder.decode(altered(message, **{name: bad}))


def test_fields_of_one_name_and_different_types_share_no_slot():
    decoder = Decoder()
    decoder.decode(Encoder().encode(COMMIT))
    with pytest.raises(ProtocolError, match="malformed Assign: contributors: slot 0 is empty"):
        decoder.decode(altered(ASSIGN, contributors=0))
