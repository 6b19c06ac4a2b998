"""Unpacking untrusted msgpack, in which one byte can stand for a Python object of 70 bytes."""

from typing import Any

import msgpack

_SHORT_BYTES = 8192  # Whatever these hold is cheap, and so a small step pays nothing for counting.
_ARRAYS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
_MAPS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))


class TooManyValuesError(ValueError):
    """The data holds more values than are allowed, in all or in one list."""


def unpack(data: bytes, max_values: int, max_length: int, errors: str = "strict") -> Any:
    """Raises `ValueError`. If there are too many values, none of them has been made."""
    try:
        if len(data) > _SHORT_BYTES:
            _count(data, max_values, max_length)
        return msgpack.unpackb(data, unicode_errors=errors)
    except msgpack.StackError:
        raise ValueError("it is nested too deep") from None
    except (msgpack.UnpackException, IndexError) as error:
        raise ValueError(type(error).__name__) from None


def _count(data: bytes, max_values: int, max_length: int) -> None:
    reader = msgpack.Unpacker(max_buffer_size=len(data), read_size=len(data))
    reader.feed(data)
    seen, announced = 0, 1
    while seen < announced:
        seen += 1
        if (first := data[reader.tell()]) in _ARRAYS:
            announced += (length := reader.read_array_header())
        elif first in _MAPS:
            announced += 2 * (length := reader.read_map_header())
        else:
            reader.skip()
            continue
        if length > max_length:
            raise TooManyValuesError(f"a list of {length} values, and the limit is {max_length}")
        if announced > max_values:
            raise TooManyValuesError(f"more than {max_values} values")
