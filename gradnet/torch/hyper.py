"""The settings in an optimizer's parameter groups, which must be the same for one update."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradnet.errors import StateError

Hyper = list[dict[str, Any]]

_LOCAL = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
"""Keys that may differ between machines."""


def hyper_of(optimizer: Optimizer) -> Hyper:
    return [settings_in(group) for group in optimizer.param_groups]


def settings_in(group: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k in group if k not in _LOCAL and (v := _plain(group[k])) is not None}


def set_hyper(optimizer: Optimizer, hyper: Hyper) -> None:
    if len(hyper) != len(optimizer.param_groups):
        raise StateError(
            f"this peer's optimizer has {len(optimizer.param_groups)} parameter groups, and the "
            f"group's has {len(hyper)}. Add a group on all peers at once, or have it from "
            "the start and thaw it with requires_grad"
        )
    for group, values in zip(optimizer.param_groups, hyper, strict=True):
        for key, value in values.items():
            if isinstance(group.get(key), Tensor):
                group[key].fill_(value)
            elif _plain(group.get(key)) != value:
                group[key] = value


@contextlib.contextmanager
def using(optimizer: Optimizer, hyper: Hyper) -> Iterator[bool]:
    """Set `hyper` for one update, and yield whether it differs from the optimizer's own."""
    own = hyper_of(optimizer)
    if own == hyper:
        yield False
        return
    set_hyper(optimizer, hyper)
    try:
        yield True
    finally:  # Restore them for the scheduler, except counters that the update itself changed.
        triples = zip(own, hyper, hyper_of(optimizer), strict=True)
        back = [{k: v for k, v in a.items() if b.get(k) == c.get(k)} for a, b, c in triples]
        set_hyper(optimizer, back)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        items = tuple(_plain(item) for item in value)
        return items if items and None not in items else None
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    if not isinstance(value, int | float):
        return None
    return value if isinstance(value, int) else float(value)
