"""Releases that state one version of the protocol must understand each other.

`version-N.txt` has the samples of `test_wire.py` as this version encodes them, in hex. If a
change fails these tests, raise `messages.VERSION`, and write that version's file with

    python -m tests.protocol.test_version
"""

from pathlib import Path
from typing import get_args

import msgpack

from gradnet.protocol.messages import VERSION, Message
from gradnet.protocol.wire import Decoder, Encoder
from tests.protocol.test_wire import MESSAGES

SAMPLES = Path(__file__).with_name(f"version-{VERSION}.txt")


def frames():
    return [bytes.fromhex(line) for line in SAMPLES.read_text().split()]


def cut_to(old, new):
    """`new`, without the fields that have been added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: cut_to(old[key], value) for key, value in new.items() if key in old}
    return new


def test_there_is_no_new_kind_of_message():
    known = {msgpack.unpackb(frame)[0] for frame in frames()}
    assert known == {kind.__name__ for kind in get_args(Message)}


def test_old_messages_are_read_and_their_fields_still_written():
    for frame in frames():
        kind, old = msgpack.unpackb(frame)
        again, new = msgpack.unpackb(Encoder().encode(Decoder().decode(frame)))
        assert (again, cut_to(old, new)) == (kind, old)


if __name__ == "__main__":
    SAMPLES.write_text("".join(f"{Encoder().encode(message).hex()}\n" for message in MESSAGES))
