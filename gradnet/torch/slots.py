"""An optimizer's state for each parameter, such as Adam's moments, as joiners get it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradnet.torch.staging import laid_out_like

_SPARSE = "(sparse)"


def slots_of(optimizer: Optimizer) -> dict[str, Any]:
    """Its `state_dict()` without the parameter groups, and with no sparse tensor."""
    state = optimizer.state_dict()
    return {key: _dense(value) for key, value in state.items() if key != "param_groups"}


def load_slots(optimizer: Optimizer, slots: Mapping[str, Any]) -> None:
    """Load copies of the tensors. Views would keep the whole snapshot in memory."""
    given, groups = _sparse(slots), optimizer.param_groups
    numbered = optimizer.state_dict()["param_groups"]
    optimizer.load_state_dict(given | {"param_groups": numbered})
    optimizer.param_groups = groups  # The caller may hold them, or a learning rate's tensor.
    for group, numbers in zip(groups, numbered, strict=True):
        for parameter, number in zip(group["params"], numbers["params"], strict=True):
            sent, loaded = given["state"].get(number), optimizer.state.get(parameter)
            if isinstance(sent, dict) and isinstance(loaded, dict):
                for key in sent.keys() & loaded.keys():
                    if isinstance(sent[key], Tensor) and isinstance(loaded[key], Tensor):
                        loaded[key] = _own_copy(sent[key], parameter, loaded[key].device)


def _own_copy(sent: Tensor, parameter: Tensor, device: torch.device) -> Tensor:
    """Keeps the dtype that was sent. `load_state_dict` rounds it to the parameter's."""
    if sent.dim() and sent.shape == parameter.shape and not sent.is_sparse:
        return laid_out_like(parameter, sent, copy=True)
    return sent.to(device, copy=True)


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
