"""The numbers in an optimizer's parameter groups, which must be the same for one update everywhere.

Switches such as `fused` are each machine's own.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradnet.errors import StateError

Hyper = list[dict[str, Any]]


def hyper_of(optimizer: Optimizer) -> Hyper:
    return [
        {key: plain for key, value in group.items() if (plain := _plain(value)) is not None}
        for group in optimizer.param_groups
    ]


def set_hyper(optimizer: Optimizer, hyper: Hyper) -> None:
    if len(hyper) != len(optimizer.param_groups):
        raise StateError(
            f"this peer's optimizer has {len(optimizer.param_groups)} parameter groups, and the "
            f"group's has {len(hyper)}"
        )
    for group, values in zip(optimizer.param_groups, hyper, strict=True):
        for key, value in values.items():
            if isinstance(group.get(key), Tensor):
                group[key].fill_(value)
            elif _plain(group.get(key)) != value:
                group[key] = value


@contextlib.contextmanager
def using(optimizer: Optimizer, hyper: Hyper) -> Iterator[bool]:
    """Gives whether the optimizer's own numbers differ. Those come back: a scheduler needs them."""
    own = hyper_of(optimizer)
    if own == hyper:
        yield False
        return
    set_hyper(optimizer, hyper)
    try:
        yield True
    finally:  # Some optimizers count in their groups. What the update has changed stays so.
        triples = zip(own, hyper, hyper_of(optimizer), strict=True)
        back = [{k: v for k, v in a.items() if b.get(k) == c.get(k)} for a, b, c in triples]
        set_hyper(optimizer, back)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        items = tuple(_plain(item) for item in value) if isinstance(value, tuple) else ()
        return items if items and None not in items else None
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if isinstance(value, int) else float(value)
