"""The settings in an optimizer's parameter groups, which must be the same for one update."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from gradnet.errors import StateError

Hyper = list[dict[str, Any]]

LOCAL = {"params", "param_names", "fused", "foreach", "capturable", "differentiable", "device"}
"""Keys that may differ between machines."""

_MODE = "train_mode"
"""A schedule-free optimizer's record of what its parameters hold. Only it may change that."""
_NOT_PLAIN = object()


def hyper_of(optimizer: Optimizer) -> Hyper:
    """Each group's numbers, strings and `None`s, and its lists and tuples of those."""
    return [
        {k: v for k in group if k not in LOCAL and (v := plain(group[k])) is not _NOT_PLAIN}
        for group in optimizer.param_groups
    ]


def settings_in(group: Mapping[str, Any]) -> dict[str, Any]:
    """Only the numbers, and tuples of numbers."""
    settings: dict[str, Any] = {}
    for key in (key for key in group if key not in LOCAL):
        value = plain(group[key])
        if isinstance(value, int | float):
            settings[key] = value
        elif isinstance(value, tuple | list) and value and {*map(type, value)} <= {int, float}:
            settings[key] = tuple(value)
    return settings


def set_hyper(optimizer: Optimizer, hyper: Hyper) -> None:
    _check_groups(optimizer, hyper)
    for group, values in zip(optimizer.param_groups, hyper, strict=True):
        for key, value in values.items():
            group[key] = _holding(group.get(key), value)


def differences(optimizer: Optimizer, hyper: Hyper) -> Hyper:
    """For each group, the settings in `hyper` that the optimizer has otherwise, or lacks."""
    _check_groups(optimizer, hyper)
    return [
        {k: v for k, v in theirs.items() if k != _MODE and not _same(own.get(k, _NOT_PLAIN), v)}
        if own != theirs
        else {}
        for own, theirs in zip(hyper_of(optimizer), hyper, strict=True)
    ]


@contextlib.contextmanager
def using(optimizer: Optimizer, hyper: Hyper) -> Iterator[Hyper]:
    """Set `hyper` for one update. Yields its `differences`, or an empty list if there are none."""
    lent = differences(optimizer, hyper)
    if not any(lent):
        yield []
        return
    before = hyper_of(optimizer)
    set_hyper(optimizer, lent)
    during = hyper_of(optimizer)
    try:
        yield lent
    finally:  # Restore them for the scheduler, except the values that the update itself advanced.
        groups = zip(lent, before, during, hyper_of(optimizer), strict=True)
        back = [
            {key: own[key] for key in keys if key in own and used[key] == now.get(key)}
            for keys, own, used, now in groups
        ]
        set_hyper(optimizer, back)


def plain(value: Any) -> Any:
    """A copy of a setting in Python's own types."""
    if value is None or type(value) in (float, bool, int, str):
        return value
    if isinstance(value, tuple | list):
        items = [plain(item) for item in value]
        if any(item is _NOT_PLAIN for item in items):
            return _NOT_PLAIN
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, int | float):  # Such as an `IntEnum`.
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, np.generic) or (isinstance(value, Tensor) and value.numel() == 1):
        return plain(value.item())
    return _NOT_PLAIN


def _holding(own: Any, value: Any) -> Any:
    """`own` changed to `value`. Tensors are filled, as the caller or a CUDA graph may hold them."""
    if _same(plain(own), value):
        return own
    if isinstance(own, Tensor) and own.numel() == 1 and isinstance(value, int | float):
        own.data.fill_(value)
        return own
    if isinstance(value, tuple | list):
        if isinstance(own, tuple | list) and len(own) == len(value):
            return (list if isinstance(own, list) else tuple)(map(_holding, own, value))
        return plain(value)  # The optimizer may change a list in place.
    return value


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(first == second or (first != first and second != second))  # Or both are NaN.


def _check_groups(optimizer: Optimizer, hyper: Hyper) -> None:
    if len(hyper) != len(optimizer.param_groups):
        raise StateError(
            f"this peer's optimizer has {len(optimizer.param_groups)} parameter groups, and the "
            f"group's has {len(hyper)}. Add a group on all peers at once, or have it from "
            "the start and thaw it with requires_grad"
        )
