"""Values that an optimizer keeps outside its `state_dict()`, as plain data and back."""

import contextlib
import random
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradnet.errors import StateError
from gradnet.tensors.state import flatten_state
from gradnet.torch.site.cuts import is_sharded, local

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

_KIND = "(kind)"  # Marks a dict that stands for a value of another type.
_MAX_DEPTH = 16


class Attributes:
    """Converts values that may be keyed by `parameters`, or by their `id`."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._device = parameters[0].device if parameters else torch.device("cpu")
        self._keys: dict[Any, Any] = {}
        for number, parameter in enumerate(parameters):
            self._keys[f"(parameter) {number}"] = parameter
            self._keys[f"(id of parameter) {number}"] = id(parameter)
        self._numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        self._filled: set[Tensor] = set()

    def parameter_in(self, keys: Iterable[Any]) -> Tensor | None:
        """The parameter that one of these encoded keys stands for, if any."""
        names = (str(key).replace("(id of ", "(") for key in keys)
        return next((self._keys[name] for name in names if name in self._keys), None)

    def sendable(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values that are data. Functions, devices, parameters and the like are left out."""
        sent = {}
        for name, value in values.items():
            with contextlib.suppress(StateError):
                sent[name] = self.encode(value)
        return sent

    def encode(self, value: Any, depth: int = 0) -> Any:
        """Raises `StateError` if `value` is not data."""
        if depth > _MAX_DEPTH:
            raise StateError("an optimizer's state is nested too deeply to be sent")
        if value is None or type(value) in (bool, int, float, str, bytes):
            return value
        if (
            type(value) in (np.ndarray, Tensor)
            or isinstance(value, np.generic)
            or is_sharded(value)
        ):
            if id(value) in self._numbers:
                raise StateError("an optimizer's state holds one of its parameters")
            # Only its dtype is checked.
            flatten_state(local(value).new_empty(0) if isinstance(value, Tensor) else value)
            return value
        if isinstance(value, dict):
            return {self._encode_key(k): self.encode(v, depth + 1) for k, v in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self.encode(item, depth + 1) for item in value)
        if isinstance(value, deque):
            return {_KIND: "deque", "state": (self.encode(list(value), depth + 1), value.maxlen)}
        kind, state = _state_of(value)
        return {_KIND: kind, "state": self.encode(state, depth + 1)}

    def decode(self, sent: Any, own: Any) -> Any:
        """A copy of `sent`, in the object `own` where that can hold it: others may refer to it."""
        if isinstance(sent, Tensor):
            return self._decode_tensor(sent, own)
        if isinstance(sent, np.ndarray):
            return sent.copy()
        if isinstance(sent, list | tuple):
            alike = isinstance(own, list | tuple) and len(own) == len(sent)
            items = list(map(self.decode, sent, own if alike else [None] * len(sent)))
            if isinstance(sent, list) and isinstance(own, list):
                own[:] = items
                return own
            return type(sent)(items)
        if not isinstance(sent, dict):
            return sent
        if _KIND in sent:
            return _with_state(own, sent[_KIND], self.decode(sent["state"], None))
        own = own if isinstance(own, dict) else {}
        keyed = {self._keys.get(name, name): value for name, value in sent.items()}
        entries = {key: self.decode(value, own.get(key)) for key, value in keyed.items()}
        own.clear()
        own.update(entries)
        return own

    def _encode_key(self, key: Any) -> Any:
        if id(key) in self._numbers:
            return f"(parameter) {self._numbers[id(key)]}"
        if isinstance(key, int) and key in self._numbers:
            return f"(id of parameter) {self._numbers[key]}"
        if isinstance(key, Tensor):
            raise StateError("an optimizer's state is keyed by a tensor that it doesn't train")
        return self.encode(key)

    def _decode_tensor(self, sent: Tensor, own: Any) -> Tensor:
        if not isinstance(own, Tensor):  # A scalar on the CPU works with tensors on any device.
            return sent.to(self._device if sent.dim() else "cpu", copy=True)
        # Parameter groups begin with one tensor of the `defaults`, and may since have parted.
        parted = own in self._filled and not torch.equal(local(own).cpu(), local(sent))
        if parted or (own.shape, own.dtype) != (sent.shape, sent.dtype):
            return sent.to(own.device, copy=True)
        self._filled.add(own)
        local(own).data.copy_(local(sent))
        return own


def _state_of(value: Any) -> tuple[str, Any]:
    if isinstance(value, torch.Generator):
        return "torch", (value.device.type, value.get_state().numpy())
    if type(value) is random.Random:
        return "random", value.getstate()
    if isinstance(value, np.random.Generator):
        return "numpy", value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return "legacy numpy", value.get_state()
    stateful = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    if stateful and not isinstance(value, nn.Module | Optimizer):
        return "stateful", value.state_dict()
    raise StateError(f"an optimizer's state holds a {type(value).__name__}, which can't be sent")


def _with_state(own: Any, kind: str, state: Any) -> Any:
    """`own` in that state. A generator that the optimizer has yet to make is made here."""
    match kind:
        case "deque":
            return deque(*state)
        case "torch":
            own = own or torch.Generator(state[0])
            own.set_state(torch.from_numpy(state[1]))
        case "random":
            own = own or random.Random()
            own.setstate(state)
        case "numpy":
            own = own or np.random.default_rng()
            own.bit_generator.state = state
        case "legacy numpy":
            own = own or np.random.RandomState()
            own.set_state(state)
        case "stateful" if own is not None:
            own.load_state_dict(state)
    return own
