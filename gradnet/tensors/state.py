"""A caller's state as plain data, and as bytes. Nothing in those is ever executed.

The bytes are the header's length (8 bytes, little-endian), the header as msgpack, and the arrays,
each starting at a multiple of 64.
"""

import math
import re
import sys
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgpack
import numpy as np

from gradnet.errors import StateError
from gradnet.tensors.layout import DTYPES, Array, Bytes, gradient_dtype
from gradnet.tensors.torch_views import as_array, as_tensor
from gradnet.tensors.unpacking import TooManyValuesError, unpack

MAX_VALUES = 2**24
"""In the header. An array counts about ten, whatever its size, and an integer three."""

_ALIGNMENT = 64
_MAX_DEPTH = 64
_SURROGATES = "surrogatepass"  # A file name that isn't UTF-8 holds some.
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}


class Flat(NamedTuple):
    """A state taken apart. The arrays may still be the caller's own."""

    outline: Any
    """Containers and exact values, with an index in place of each array or float."""
    arrays: list[Array]
    names: list[str]


def flatten_state(state: object) -> Flat:
    """Raises `StateError` for anything but arrays, tensors, plain values and containers of them."""
    flat = Flat(None, [], [])
    return flat._replace(outline=_outline(state, (), flat))


def pack_state(flat: Flat) -> Bytes:
    """A copy, which stays as it is when the state moves on."""
    header = encoded((flat.outline, [(dtype_name(a), a.shape) for a in flat.arrays]))
    offsets = _offsets(len(header), [array.nbytes for array in flat.arrays])
    packed = np.zeros(offsets[-1], np.uint8)
    packed[: 8 + len(header)] = np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8)
    for array, offset in zip(flat.arrays, offsets, strict=False):
        np.ndarray(array.shape, array.dtype, packed, offset)[...] = array
    return packed


def unpack_state(packed: Bytes) -> Any:
    """The state, whose arrays are views of `packed`."""
    try:
        length = int.from_bytes(packed[:8].tobytes(), "little")
        header = packed[8 : 8 + length].tobytes()
        outline, listed = unpack(header, MAX_VALUES, MAX_VALUES, _SURROGATES)
        specs = [(_dtype(name), _shape(shape)) for name, shape in listed]
        offsets = _offsets(length, [math.prod(shape) * dtype.itemsize for dtype, shape in specs])
        arrays: list[Array] = [
            np.ndarray(shape, dtype, packed, offset)
            for (dtype, shape), offset in zip(specs, offsets, strict=False)
        ]
        if not all(_is_unicode(array) for array in arrays if array.dtype.kind == "U"):
            raise ValueError("an array of strings is not Unicode")
        return _build(outline, dict(enumerate(arrays)))
    except TooManyValuesError as error:
        raise StateError(f"the group's state holds {error}; keep long lists as arrays") from None
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise StateError(f"the group's state is malformed: {error}") from error


def encoded(plain: object) -> bytes:
    data: bytes = msgpack.packb(plain, unicode_errors=_SURROGATES)
    return data


def dtype_name(array: Array) -> str:
    return "bfloat16" if gradient_dtype(array.dtype) == "bfloat16" else array.dtype.str


def _dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        return DTYPES[name]
    if not re.fullmatch(r"[<>|][biufcSU]\d+", name):  # NumPy would parse much more.
        raise ValueError(f"dtype {name[:40]!r} can't be sent")
    return np.dtype(name)


def _shape(sides: Any) -> tuple[int, ...]:
    if len(sides) > 64 or not all(isinstance(side, int) and side >= 0 for side in sides):
        raise ValueError("an array has an impossible shape")
    return tuple(sides)


def _is_unicode(strings: Array) -> bool:
    """NumPy doesn't check, and then makes strings that Python can't hold."""
    codes = np.frombuffer(strings.tobytes(), strings.dtype.str[0] + "u4")
    return bool(codes.max(initial=0) <= sys.maxunicode)


def _offsets(header: int, sizes: list[int]) -> list[int]:
    """Where each array starts, and then where the last ends."""
    offsets = [-(-(8 + header) // _ALIGNMENT) * _ALIGNMENT]
    for size in sizes:
        offsets.append(offsets[-1] + -(-size // _ALIGNMENT) * _ALIGNMENT)
    return offsets


def _outline(node: Any, path: tuple[object, ...], flat: Flat) -> Any:
    name = ".".join(map(str, path)) or "the state"
    if len(path) > _MAX_DEPTH:
        raise StateError(f"the state is nested more than {_MAX_DEPTH} deep")
    if leaf := _as_array(node, name):
        flat.arrays.append(leaf[1])
        flat.names.append(name)
        return [leaf[0], len(flat.arrays) - 1]
    if node is None or isinstance(node, bool | str | bytes):
        return node
    if isinstance(node, int):
        return ["int", hex(node)]  # A random generator's state has more than 64 bits.
    if isinstance(node, Mapping):
        kind = next((k for k, mapping in _MAPPINGS.items() if isinstance(node, mapping)), "dict")
        pairs = [[_outline(k, path, flat), _outline(v, (*path, k), flat)] for k, v in node.items()]
        return [kind, pairs]
    if isinstance(node, list | tuple):
        items = [_outline(item, (*path, index), flat) for index, item in enumerate(node)]
        return ["list" if isinstance(node, list) else "tuple", items]
    raise StateError(
        f"state_dict() holds a {type(node).__name__} at {name!r}; only arrays, tensors, numbers, "
        "strings, bytes, None, and dicts, lists and tuples of them can be sent"
    )


def _as_array(node: Any, name: str) -> tuple[str, Array] | None:
    torch = sys.modules.get("torch")  # Unless the caller has imported it, there are no tensors.
    try:
        if torch and isinstance(node, torch.Tensor):
            tensor = node.detach().cpu().resolve_conj()
            return "tensor", as_array(tensor)
        for kind, types in (("array", np.ndarray), ("scalar", np.generic), ("float", float)):
            if isinstance(node, types):
                array = np.asarray(node)
                _dtype(dtype_name(array))
                return kind, array
    except (TypeError, ValueError, RuntimeError) as error:
        raise StateError(f"state_dict() can't be read at {name!r}: {error}") from error
    return None


def _build(outline: Any, arrays: dict[int, Array]) -> Any:
    """It uses each array up, or a short header could have a long one copied over and over."""
    if outline is None or isinstance(outline, bool | str | bytes):
        return outline
    kind, content = outline
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({_build(k, arrays): _build(v, arrays) for k, v in content})
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_build(item, arrays) for item in content)
    if kind == "int":
        return int(content, 16)
    array = arrays.pop(content)
    if kind == "array":
        return array
    if kind != "tensor":
        return array.item() if kind == "float" else array[()]
    if not sys.modules.get("torch"):
        raise StateError("the group's state holds PyTorch tensors, and this peer's does not")
    return as_tensor(array)
