"""Checks on what the wrappers are given."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import LBFGS, Optimizer

from gradnet.errors import ConfigError
from gradnet.errors.wording import hint
from gradnet.peer.blocking import connect
from gradnet.peer.options import Options
from gradnet.torch.transparent import TransparentOptimizer

Optimizers = Optimizer | Sequence[Optimizer]
Models = nn.Module | Sequence[nn.Module]

_MAX_OPTIMIZERS = 64  # A step names those that it is for in one short word.


def check_keywords(wrapper: type, given: Iterable[str]) -> None:
    """`connect` would refuse unknown keywords too, but couldn't suggest the wrapper's own."""
    parameters = [p for f in (wrapper, connect) for p in inspect.signature(f).parameters.values()]
    known = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} | {*Options.__annotations__}
    for key in given:
        if key in ("state", "position"):
            raise ConfigError(
                f"the optimizer sets {key} itself; use its track() and load_state_dict()"
            )
        if key not in known:
            raise ConfigError(
                f"{wrapper.__name__} has no keyword {key}{hint(key, {*known, 'url'})}"
            )


def check_wrapped(
    wrapper: str, optimizer: Optimizers, model: Models
) -> tuple[list[Optimizer], list[nn.Module]]:
    """The optimizers and the models, as lists."""
    optimizers, models = _listed(optimizer), _listed(model)
    for given, kind in (optimizers, Optimizer), (models, nn.Module):
        if not given or not all(isinstance(each, kind) for each in given):
            raise ConfigError(
                f"{wrapper} takes an optimizer, and then its model; or a list of either"
            )
    if len(optimizers) > _MAX_OPTIMIZERS:
        raise ConfigError(f"{wrapper} takes at most {_MAX_OPTIMIZERS} optimizers")
    if any(isinstance(each, LBFGS) for each in optimizers):
        raise ConfigError("LBFGS needs several gradients for one update, and a step gives one")
    if any(isinstance(each, TransparentOptimizer) for each in optimizers):
        raise ConfigError("this optimizer is a peer already")
    if any(type(each).__name__ == "ZeroRedundancyOptimizer" for each in optimizers):
        raise ConfigError(
            "a joining peer couldn't be given a ZeroRedundancyOptimizer's state; to shard that, "
            "use fully_shard with a plain optimizer"
        )
    return optimizers, models


def check_step_arguments(members: list[Optimizer], arguments: Mapping[str, Any]) -> None:
    """Further keywords of `step` go to the wrapped optimizers, so those must take them."""
    for key in arguments:
        for member in members:
            try:
                inspect.signature(member.step).bind_partial(**{key: None})
            except TypeError:
                known = {"weight", "scalars", "only"}
                raise TypeError(f"step() has no keyword {key}{hint(key, known)}") from None


def _listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]
