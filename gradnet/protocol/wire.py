"""Messages to msgpack and back."""

import dataclasses
import itertools
import math
import reprlib
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgpack
from pydantic import Field, StrictBool, StrictInt, StrictStr, TypeAdapter, ValidationError

from gradnet.errors import ProtocolError
from gradnet.protocol.fields import Natural
from gradnet.protocol.messages import VERSION, Commit, Hello, Message
from gradnet.tensors.layout import Layout, TensorSpec
from gradnet.tensors.tree import MAX_DEPTH, MAX_TENSORS

MAX_MESSAGE_BYTES = 32 * 2**20
MAX_LAYOUT_BYTES = 2**40

_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}
_FIELDS = {kind: [field.name for field in dataclasses.fields(kind)] for kind in _KINDS.values()}
_VALIDATORS: dict[str, TypeAdapter[Message]] = {n: TypeAdapter(k) for n, k in _KINDS.items()}
_ROLLS = ("contributors", "bystanders", "instances")
"""The fields of a commit that grow with the group. Every peer would read them in every step."""


class _Spec(NamedTuple):
    path: Annotated[tuple[StrictStr | StrictInt, ...], Field(max_length=MAX_DEPTH)]
    containers: Annotated[str, Field(strict=True, pattern="^[dlt]*$")]
    dtype: Literal["float64", "float32", "float16", "bfloat16"] | None
    shape: Annotated[tuple[Natural, ...], Field(max_length=64)]
    beside: StrictBool = False


_SPECS: TypeAdapter[list[_Spec]] = TypeAdapter(
    Annotated[list[_Spec], Field(min_length=1, max_length=MAX_TENSORS)]
)


class Encoder:
    """Encodes one direction of one connection.

    A layout, and each of a commit's lists of peers, is sent only when it changes.
    """

    def __init__(self) -> None:
        self._layout: Layout | None = None
        self._rolls: dict[str, tuple[str, ...]] = {}

    def encode(self, message: Message) -> bytes:
        kind = type(message).__name__
        return msgpack.packb((kind, self._fields(message)), unicode_errors="replace")

    def _fields(self, message: Message) -> dict[str, Any]:
        fields = {name: getattr(message, name) for name in _FIELDS[type(message)]}
        if commit := fields.get("commit"):
            fields["commit"] = self._fields(commit)
        if layout := fields.get("layout"):
            fields["layout"] = None if layout == self._layout else layout.specs
            self._layout = layout
        for name in _ROLLS if isinstance(message, Commit) else ():
            before, self._rolls[name] = self._rolls.get(name), fields[name]
            if fields[name] == before:
                fields[name] = None
        return fields


class Decoder:
    """Decodes what one `Encoder` made. Anything else raises `ProtocolError`."""

    def __init__(self) -> None:
        self._layout: Layout | None = None
        self._rolls: dict[str, tuple[str, ...]] = {}

    def decode(self, data: bytes) -> Message:
        try:
            unpacked = msgpack.unpackb(data, max_array_len=MAX_TENSORS, max_map_len=MAX_TENSORS)
        except (ValueError, msgpack.UnpackException) as error:
            cause = str(error) or type(error).__name__
            raise ProtocolError(f"malformed message: not valid msgpack ({cause})") from None
        match unpacked:
            case [str(kind), dict(fields)] if kind in _KINDS:
                try:
                    return self._validate(kind, fields)
                except ValidationError as error:
                    problem = error.errors()[0]
                    where = ".".join(map(str, problem["loc"]))[:100]
                    raise ProtocolError(f"malformed {kind}: {where}: {problem['msg']}") from None
            case [str(kind), dict()]:
                raise ProtocolError(f"unknown message {kind[:40]!r}")
        raise ProtocolError("malformed message: expected [kind, fields]")

    def _validate(self, kind: str, fields: dict[str, Any]) -> Message:
        if _KINDS[kind] is Hello and fields.get("version") != VERSION:
            version = reprlib.repr(fields.get("version"))[:20]  # `str` fails on deep nesting.
            raise ProtocolError(
                f"the peer speaks protocol version {version} and the "
                f"coordinator version {VERSION}; install the same gradnet on both"
            )
        if "commit" in _FIELDS[_KINDS[kind]] and isinstance(fields.get("commit"), dict):
            fields["commit"] = self._validate("Commit", fields["commit"])
        if "layout" in _FIELDS[_KINDS[kind]]:
            if fields.get("layout") is not None:
                self._layout = layout_from(fields["layout"])
            fields["layout"] = self._layout
        if _KINDS[kind] is Commit:
            return self._commit(fields)
        return _VALIDATORS[kind].validate_python(fields)

    def _commit(self, fields: dict[str, Any]) -> Message:
        known: dict[str, Any] = {k: v for k, v in self._rolls.items() if fields.get(k, ()) is None}
        commit = _VALIDATORS["Commit"].validate_python(fields | dict.fromkeys(known, ()))
        commit = dataclasses.replace(commit, **known)  # They were checked when they came.
        self._rolls = {name: getattr(commit, name) for name in _ROLLS}
        return commit


def layout_from(raw: object) -> Layout:
    """The layout whose `specs` were unpacked as `raw`."""
    layout = Layout(TensorSpec(*spec) for spec in _SPECS.validate_python(raw))
    if any(len(spec.path) != len(spec.containers) for spec in layout.specs):
        raise ProtocolError("malformed layout: a path and its containers differ in length")
    for before, after in itertools.pairwise(layout.specs):
        if after.path[: len(before.path)] == before.path:
            raise ProtocolError("malformed layout: one tensor's name is, or is inside, another's")
    # An empty tensor has no bytes, yet NumPy can't make one whose other sides are absurd.
    extents = (math.prod(filter(None, spec.shape)) for spec in layout.specs)
    if max(layout.nbytes, *extents) > MAX_LAYOUT_BYTES:
        raise ProtocolError("the gradient is larger than the limit of 1 TiB")
    return layout
