"""Messages to msgpack and back.

On a connection each message is sealed: its last field, `check`, is a hash of all the bytes before
it, seeded with the message's number. So a message that is changed, lost or repeated is noticed.
"""

import contextlib
import dataclasses
import itertools
import math
import reprlib
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgpack
from pydantic import Field, StrictBool, StrictInt, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator
from xxhash import xxh3_64_digest

from gradnet.errors import GradientError, GradnetError, ProtocolError
from gradnet.protocol.fields import Frozen, Natural, printable
from gradnet.protocol.messages import VERSION, Hello, Message
from gradnet.protocol.recurring import LAYOUT, RECURRING, RecurringField, SentValues, slot_and_value
from gradnet.settings.limits import CEILING, MAX_KEY_LENGTH, MAX_NESTING, Limits, too_large
from gradnet.tensors.layout import Layout, TensorSpec, dtype_named
from gradnet.tensors.untrusted_msgpack import TooManyValuesError, unpack

_VALUES_PER_TENSOR = 16  # A tensor takes six, and one for each key and each dimension.
_OTHER_VALUES = 2**19
_LIST_LENGTH = 100_000  # However low `max_tensors` is: there are also lists of leases and peers.
_FIELD_BYTES = 64 * 1024  # A contribution's scalars and small fields fit in this.
_LEASE_BYTES = 19
_CHECK_BYTES = 8
_BEFORE_CHECK = msgpack.packb("check") + msgpack.packb(bytes(_CHECK_BYTES))[:-_CHECK_BYTES]


class DamagedError(ProtocolError):
    """A message is not what was sent. Its connection is of no more use, but another will be."""


def _failing_fast(schema: Any) -> Any:
    """Stop at a list's first bad item. Each error takes a thousand times the item's memory."""
    if isinstance(schema, list):
        return [_failing_fast(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {key: _failing_fast(value) for key, value in schema.items()}
    return copy | {"fail_fast": True} if schema.get("type") in ("list", "tuple") else copy


def _validator(kind: Any) -> SchemaValidator:
    return SchemaValidator(_failing_fast(TypeAdapter(kind).core_schema))


def _fields_of(kind: type[Message]) -> list[tuple[str, bytes, RecurringField | None]]:
    """Each field's name, the msgpack of that name, and the field itself if it is recurring."""
    recurring = {field.name: field for field in RECURRING.get(kind, ())}
    names = (field.name for field in dataclasses.fields(kind))
    return [(name, msgpack.packb(name), recurring.get(name)) for name in names]


_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}
_FIELDS = {kind: _fields_of(kind) for kind in _KINDS.values()}
_VALIDATORS = {name: _validator(kind) for name, kind in _KINDS.items()}
_CARRYING_COMMITS = {kind for kind in _KINDS.values() if "commit" in kind.__annotations__}

_Slot = tuple[RecurringField, int]
_Key = Annotated[str, Field(strict=True, max_length=MAX_KEY_LENGTH)]


class _Spec(NamedTuple):
    path: Annotated[tuple[_Key | StrictInt, ...], Field(max_length=MAX_NESTING)]
    containers: Annotated[str, Field(strict=True, pattern="^[dlt]*$")]
    dtype: Literal["float64", "float32", "float16", "bfloat16"] | None
    shape: Annotated[tuple[Natural, ...], Field(max_length=64)]
    non_gradient: StrictBool = False


_SPECS = _validator(Annotated[list[_Spec], Field(min_length=1)])


class Encoder:
    """Encodes one direction of one connection. `recurring.py` tells what it doesn't send twice."""

    def __init__(self) -> None:
        self._sent: defaultdict[RecurringField, SentValues] = defaultdict(SentValues)
        self._numbers = itertools.count()

    def encode(self, message: Message) -> bytes:
        return b"".join(self._parts(message, sealed=False))

    def seal(self, message: Message) -> bytes:
        """Encode it for `Decoder.unseal`."""
        body = b"".join(self._parts(message, sealed=True))
        return body + xxh3_64_digest(body, next(self._numbers))

    def _parts(self, message: Message, sealed: bool) -> list[bytes]:
        """`[kind, fields]`. If it is to be `sealed`, it ends just before the bytes of `check`."""
        packer = msgpack.Packer(unicode_errors="replace")
        parts = [packer.pack_array_header(2), packer.pack(type(message).__name__)]
        parts += self._fields(message, packer, more=sealed)
        return [*parts, _BEFORE_CHECK] if sealed else parts

    def _fields(self, message: Any, packer: msgpack.Packer, more: int = 0) -> list[bytes]:
        """The map of its fields, with room for so many `more`."""
        fields = _FIELDS[type(message)]
        parts = [packer.pack_map_header(len(fields) + more)]
        for name, key, recurring in fields:
            value = getattr(message, name)
            if recurring:
                parts += key, self._sent[recurring].encode(recurring.pack(value))
            elif isinstance(value, Frozen):
                parts += key, *self._fields(value, packer)
            else:
                parts += key, packer.pack(value)
        return parts


class Decoder:
    """Decodes what one `Encoder` made. Anything else raises `ProtocolError`."""

    def __init__(self, limits: Limits = CEILING) -> None:
        self._limits = limits
        self._max_values = _VALUES_PER_TENSOR * limits.max_tensors + _OTHER_VALUES
        self._max_length = max(limits.max_tensors, _LIST_LENGTH)
        self._slots: dict[_Slot, object] = {}
        self._numbers = itertools.count()

    def unseal(self, data: bytes) -> Message:
        """Decode the next message of a connection. Raises `DamagedError` if its check fails."""
        number = next(self._numbers)
        if xxh3_64_digest(memoryview(data)[:-_CHECK_BYTES], number) == data[-_CHECK_BYTES:]:
            return self.decode(data)
        if not number and self._is_from_another_version(data):
            return self.decode(data)
        raise DamagedError("a message was damaged on the way")

    def _is_from_another_version(self, data: bytes) -> bool:
        """A version's `Hello` and its refusal must be understood whatever else has changed.

        One damaged byte can't make a sealed message pass for these, as they have no `check`.
        """
        with contextlib.suppress(ValueError):
            match unpack(data, self._max_values, self._max_length):
                case [_, {"check": _}]:
                    pass
                case ["Hello", {"version": version}]:
                    return bool(version != VERSION)
                case ["Dismissed", {"code": "protocol"}]:
                    return True
        return False

    def decode(self, data: bytes) -> Message:
        try:
            unpacked = unpack(data, self._max_values, self._max_length)
        except TooManyValuesError as error:
            raise ProtocolError(f"the message holds {error}; max_tensors raises that") from None
        except ValueError as error:
            cause = str(error) or type(error).__name__
            raise ProtocolError(f"malformed message: not valid msgpack ({cause})") from None
        match unpacked:
            case [str(kind), dict(fields)] if kind in _KINDS:
                try:
                    return self._validate(kind, fields)
                except ValidationError as error:
                    raise ProtocolError(f"malformed {kind}: {_explain(error)}") from None
            case [str(kind), dict()]:
                raise ProtocolError(f"unknown message {kind[:40]!r}")
        raise ProtocolError("malformed message: expected [kind, fields]")

    def _validate(self, name: str, fields: dict[str, Any]) -> Message:
        kind = _KINDS[name]
        if kind is Hello:
            _check_version(fields.get("version"))  # First: another version may have other fields.
        if kind in _CARRYING_COMMITS and isinstance(fields.get("commit"), dict):
            fields["commit"] = self._validate("Commit", fields["commit"])
        held, new = self._resolve(name, fields) if kind in RECURRING else ((), ())
        message: Message = _VALIDATORS[name].validate_python(fields)
        for field, slot in new:
            self._slots[field, slot] = getattr(message, field.name)
        for field, slot in held:  # In place: nobody has seen it yet, and a copy would be slow.
            object.__setattr__(message, field.name, self._slots[field, slot])
        if isinstance(message, Hello):
            _check_name("this node's name", message.name, self._limits, ProtocolError)
        return message

    def _resolve(self, name: str, fields: dict[str, Any]) -> tuple[list[_Slot], list[_Slot]]:
        """Ready the recurring `fields` for validation. Returns the slots to read, and to fill."""
        held, new = [], []
        for field in RECURRING[_KINDS[name]]:
            if type(raw := fields.get(field.name)) is int:
                if (field, raw) not in self._slots:
                    raise ProtocolError(f"malformed {name}: {field.name}: slot {raw} is empty")
                fields[field.name] = field.stand_in  # The value was checked when it came.
                held.append((field, raw))
            elif field.name in fields:
                slot, raw = slot_and_value(raw)
                is_layout = field is LAYOUT and raw is not None
                fields[field.name] = layout_from(raw, self._limits) if is_layout else raw
                new.append((field, slot))
        return held, new


def layout_from(raw: object, limits: Limits = CEILING) -> Layout:
    """The layout whose `specs` were unpacked as `raw`."""
    _check_count(len(raw) if isinstance(raw, list) else 0, limits, ProtocolError)
    specs = [TensorSpec(*spec) for spec in _SPECS.validate_python(raw)]
    _check_size(specs, limits, ProtocolError)
    layout = Layout(specs)
    if any(len(spec.path) != len(spec.containers) for spec in layout.specs):
        raise ProtocolError("malformed layout: a path and its containers differ in length")
    for before, after in itertools.pairwise(layout.specs):
        if after.path[: len(before.path)] == before.path:
            raise ProtocolError("malformed layout: one tensor's name is, or is inside, another's")
    return layout


def check_contribution(layout: Layout, carried: int, leases: int, limits: Limits) -> None:
    """Raise `GradientError` if it exceeds `limits`. `carried` counts its data, note and sketch."""
    nbytes = _checked_length(layout, limits) + carried + _LEASE_BYTES * leases + _FIELD_BYTES
    if nbytes > limits.max_message_bytes:
        raise GradientError(too_large("message", nbytes, limits.max_message_bytes))


@lru_cache(maxsize=8)
def _checked_length(layout: Layout, limits: Limits) -> int:
    _check_count(len(layout.specs), limits, GradientError)
    _check_size(layout.specs, limits, GradientError)
    return len(msgpack.packb(layout.specs))


def _check_version(theirs: object) -> None:
    if theirs != VERSION:
        version = reprlib.repr(theirs)[:20]  # `str` fails on deep nesting.
        raise ProtocolError(
            f"the node speaks protocol version {version} and the coordinator version {VERSION}; "
            "install the same gradnet on both"
        )


def _check_count(tensors: int, limits: Limits, error: type[GradnetError]) -> None:
    if tensors > limits.max_tensors:
        raise error(
            f"the gradient has {tensors} tensors, and the coordinator's max_tensors is "
            f"{limits.max_tensors}"
        )


def _check_name(what: str, name: str, limits: Limits, error: type[GradnetError]) -> None:
    if len(name) > limits.max_name_length:
        raise error(
            f"{what} has {len(name)} characters, and the coordinator's max_name_length is "
            f"{limits.max_name_length}"
        )


def _check_size(specs: Sequence[TensorSpec], limits: Limits, error: type[GradnetError]) -> None:
    nbytes = sum(math.prod(s.shape) * dtype_named(s.dtype).itemsize for s in specs if s.dtype)
    if nbytes > limits.max_gradient_bytes:
        raise error(too_large("gradient", min(nbytes, 2**64), limits.max_gradient_bytes))
    if (depth := max(len(spec.path) for spec in specs)) > limits.max_nesting:
        raise error(
            f"the gradient is nested {depth} deep, and the coordinator's max_nesting is "
            f"{limits.max_nesting}"
        )
    keys = (key for spec in specs for key in spec.path if isinstance(key, str))
    _check_name("a tensor's key", max(keys, key=len, default=""), limits, error)
    # An empty tensor has no bytes, yet NumPy can't make one whose other sides are absurd.
    if any(math.prod(filter(None, spec.shape)) > CEILING.max_gradient_bytes for spec in specs):
        raise error("an empty tensor has an impossible shape")


def _explain(error: ValidationError) -> str:
    if error.error_count() > 1000:  # Listing them would take far more memory than finding them.
        return f"{error.error_count()} bad values"
    problem = error.errors(include_url=False)[0]
    where = ".".join(str(key)[:100] for key in problem["loc"])[:100]
    return printable(f"{where}: {problem['msg']}")
