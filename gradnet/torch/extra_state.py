"""What a model's modules return from `get_extra_state()`, as joiners get it."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import xxhash
from torch import nn

from gradnet.errors import StateError
from gradnet.tensors.state import can_be_sent
from gradnet.torch.names import plain_name


def extra_state_of(model: nn.Module) -> dict[str, Any]:
    """By module. A state that can't be sent may be a constant, so a checksum of its text goes."""
    return {name: _entry(module) for name, module in _modules_with_state(model).items()}


def load_extra_state(model: nn.Module, entries: Mapping[str, Any]) -> None:
    for name, module in _modules_with_state(model).items():
        entry = entries.get(name, {})
        if "state" in entry:  # Load a copy. Views would keep the whole snapshot in memory.
            module.set_extra_state(copy.deepcopy(entry["state"]))
        elif entry and _entry(module).get("checksum") != entry["checksum"]:
            raise StateError(
                f"the extra state of {name or 'the model'} differs from the group's, and can't be "
                "sent. Let get_extra_state() return only tensors, numbers and strings, and dicts "
                "and lists of them"
            )


def _modules_with_state(model: nn.Module) -> dict[str, nn.Module]:
    return {
        plain_name(name): module
        for name, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
        and type(module).set_extra_state is not nn.Module.set_extra_state
    }


def _entry(module: nn.Module) -> dict[str, Any]:
    state = module.get_extra_state()
    if can_be_sent(state):
        return {"state": state}
    shown = re.sub(r" at 0x\w+", "", ascii((state, state.__getstate__())))
    return {"checksum": xxhash.xxh3_64_hexdigest(shown.encode())}
