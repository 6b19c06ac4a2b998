"""An optimizer's state, such as Adam's moments, as joiners get it.

A joiner must go on exactly as the others do, so it gets more than a checkpoint holds: also the
optimizer's plain attributes, and the state of the optimizers inside it.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradnet.errors import StateError
from gradnet.torch.attributes import GENERATORS, Attributes
from gradnet.torch.hyper import LOCAL
from gradnet.torch.optimizer_list import parameters_of
from gradnet.torch.staging import laid_out_like

_SPARSE = "(sparse)"
_NOT_ATTRIBUTES = {"defaults", "state", "param_groups", "grad_scale", "found_inf", "_opt_called"}
_TORCHS_OWN = ("_optimizer_", "_warned_", "_step_supports_amp", "_need_device_dtype_check")
"""How the names of PyTorch's own hooks and flags begin."""


def slots_of(optimizer: Optimizer) -> dict[str, Any]:
    """All of its state but the settings that `hyper_of` gives, and with no sparse tensor."""
    attributes, slots = _attributes_for(optimizer), {}
    for number, level in enumerate(_levels(optimizer)):
        groups = (_values_beside_hyper(group, optimizer) for group in level.param_groups)
        slots[str(number)] = {
            "state": _state_of(level, attributes),
            "attributes": attributes.sendable(_attributes_of(level)),
            "groups": [attributes.sendable(values) for values in groups],
        }
    return {name: _dense(level) for name, level in slots.items()}


def compared_slots_of(optimizer: Optimizer) -> dict[str, Any]:
    """The part of `slots_of` that must not drift. A plain number may be a peer's own timing."""
    attributes, slots = _attributes_for(optimizer), {}
    for number, level in enumerate(_levels(optimizer)):
        own = _attributes_of(level)
        compared = {k: v for k, v in own.items() if isinstance(v, (Tensor, *GENERATORS))}
        slots[str(number)] = {
            "state": _state_of(level, attributes),
            "attributes": attributes.sendable(compared),
        }
    return {name: _dense(level) for name, level in slots.items()}


def load_slots(optimizer: Optimizer, slots: Mapping[str, Any]) -> None:
    """Load copies of the tensors. Views would keep the whole snapshot in memory."""
    attributes, levels = _attributes_for(optimizer), _levels(optimizer)
    if len(levels) != len(slots):
        raise StateError(
            f"this peer's optimizer is made of {len(levels)} optimizers, and the group's of "
            f"{len(slots)}; all peers need the same optimizer"
        )
    for number, level in reversed(list(enumerate(levels))):
        given = _sparse(slots[str(number)])
        if not _inside(level):
            with _keeping_identity(optimizer, take_settings=False):
                _load_state(level, given["state"], attributes)
        elif given["state"] is not None:
            attributes.decode(given["state"], level.state)
        for name, value in given["attributes"].items():
            vars(level)[name] = attributes.decode(value, vars(level).get(name))
        for group, values in zip(level.param_groups, given["groups"], strict=True):
            group.update({k: attributes.decode(v, group.get(k)) for k, v in values.items()})


def parameter_at(optimizer: Optimizer, path: Sequence[Any]) -> Tensor | None:
    """The parameter to which the entry at this `path` in `slots_of` belongs, if any."""
    levels = {str(number): level for number, level in enumerate(_levels(optimizer))}
    match path:
        case [level, "state", "state", int(number), *_] if level in levels:
            return dict(enumerate(parameters_of(levels[level]))).get(number)
    return _attributes_for(optimizer).parameter_in(path)


def load_keeping_groups(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """`optimizer.load_state_dict`, after which every parameter group is still the same dict."""
    with _keeping_identity(optimizer, take_settings=True):
        optimizer.load_state_dict(state_dict)


@contextlib.contextmanager
def _keeping_identity(optimizer: Optimizer, take_settings: bool) -> Iterator[None]:
    """Loading replaces `param_groups` and `state`, which an optimizer around them may share.

    That optimizer would then show one learning rate and step with another.
    """
    before = [
        (vars(level), vars(level).get("param_groups"), vars(level).get("state"))
        for level in _levels(optimizer)
    ]
    try:
        yield
    finally:
        for own, groups, state in before:
            if groups is not None:
                if take_settings:
                    for group, loaded in zip(groups, own["param_groups"], strict=True):
                        _refill(group, loaded)
                own["param_groups"] = groups
            if isinstance(state, dict):
                _refill(state, own["state"])
                own["state"] = state


def _refill(kept: dict[Any, Any], loaded: Mapping[Any, Any]) -> None:
    if kept is not loaded:
        kept.clear()
        kept.update(loaded)


def _levels(optimizer: Optimizer) -> list[Optimizer]:
    """`optimizer`, and all those inside it at any depth."""
    levels = [optimizer]
    for level in levels:
        for inner in _inside(level):
            if inner not in levels:
                levels.append(inner)
    return levels


def _inside(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that are its attributes, or are in a list, tuple or dict that is."""
    candidates: list[Any] = []
    for value in _attributes_of(optimizer).values():
        if isinstance(value, list | tuple | dict):
            candidates += value.values() if isinstance(value, dict) else value
        else:
            candidates.append(value)
    return [candidate for candidate in candidates if isinstance(candidate, Optimizer)]


def _attributes_for(optimizer: Optimizer) -> Attributes:
    parameters = (p for level in _levels(optimizer) for p in parameters_of(level))
    return Attributes(list(dict.fromkeys(parameters)))


def _attributes_of(optimizer: Optimizer) -> dict[str, Any]:
    """Strings are left out: they name a device or a backend, which is each machine's own."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if not (name in _NOT_ATTRIBUTES or name.startswith(_TORCHS_OWN) or isinstance(value, str))
    }


def _values_beside_hyper(group: Mapping[str, Any], outermost: Optimizer) -> dict[str, Any]:
    """`hyper_of` has only the outermost optimizer's groups, and turns tensors into numbers."""
    values = {key: value for key, value in group.items() if key not in LOCAL}
    if not any(group is other for other in outermost.param_groups):
        return values
    # Whether a rate is a tensor is each machine's own choice.
    return {k: v for k, v in values.items() if not (k.endswith("lr") or _is_simple(v))}


def _is_simple(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_simple, value))
    return value is None or type(value) in (bool, int, float, str)


def _state_of(optimizer: Optimizer, attributes: Attributes) -> Any:
    """An optimizer around others gives only its own `state`, if it has one.

    Its `state_dict()` may leave that out, or leave out theirs, or key it by memory addresses.
    """
    inside, own = _inside(optimizer), vars(optimizer).get("state")
    if not inside:
        return {k: v for k, v in optimizer.state_dict().items() if k != "param_groups"}
    shared = any(own is getattr(inner, "state", None) for inner in inside)
    return attributes.encode(own) if isinstance(own, dict) and not shared else None


def _load_state(optimizer: Optimizer, given: dict[str, Any], attributes: Attributes) -> None:
    numbered = optimizer.state_dict().get("param_groups", [])
    parameters = {
        number: parameter
        for group, numbers in zip(optimizer.param_groups, numbered, strict=False)
        for parameter, number in zip(group["params"], numbers["params"], strict=True)
    }
    before = dict(optimizer.state)
    optimizer.load_state_dict(given | {"param_groups": numbered} if numbered else given)
    state: dict[Any, Any] = optimizer.state
    for key, sent in given.get("state", {}).items():
        if (parameter := parameters.get(key)) is not None:
            if parameter in state:
                state[parameter] = _as_sent(sent, state[parameter], parameter)
        elif state.get(key) is sent:  # It belongs to no parameter, and was loaded as it came.
            state[key] = attributes.decode(sent, before.get(key))


def _as_sent(sent: Any, loaded: Any, parameter: Tensor) -> Any:
    """Undo `load_state_dict`'s casts: it rounds to the parameter's dtype, and garbles strings."""
    if isinstance(sent, Tensor) and isinstance(loaded, Tensor):
        if sent.dim() and sent.shape == parameter.shape and not sent.is_sparse:
            return laid_out_like(parameter, sent, copy=True)
        return sent.to(loaded.device, copy=True)
    if isinstance(sent, dict) and isinstance(loaded, dict):
        return loaded | {k: _as_sent(sent[k], loaded[k], parameter) for k in sent if k in loaded}
    if type(sent) is type(loaded) and type(sent) in (list, tuple) and len(sent) == len(loaded):
        return type(sent)(_as_sent(a, b, parameter) for a, b in zip(sent, loaded, strict=True))
    return sent if isinstance(sent, str) and isinstance(loaded, str) else loaded


def _dense(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _dense(value) for key, value in node.items()}
    if isinstance(node, Tensor) and node.is_sparse:  # Not coalesced, as that would round.
        return {_SPARSE: (node._indices(), node._values(), tuple(node.shape), node.is_coalesced())}
    return node


def _sparse(node: Any) -> Any:
    if not isinstance(node, Mapping):
        return node
    if _SPARSE not in node:
        return {key: _sparse(value) for key, value in node.items()}
    indices, values, shape, coalesced = node[_SPARSE]
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=coalesced, check_invariants=True
    )
