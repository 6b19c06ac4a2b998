"""The keywords of the optimizers, beyond those of `connect`."""

import inspect
from collections.abc import Iterable

from gradnet.errors import ConfigError
from gradnet.errors.wording import nearest
from gradnet.peer.blocking import connect
from gradnet.peer.options import Options
from gradnet.settings.base import Settings
from gradnet.settings.values import Count, Fraction, Positive


class OptimizerConfig(Settings):
    max_grad_norm: Positive | None
    accumulation_steps: Count


class DiLoCoConfig(Settings):
    max_grad_norm: Positive | None
    local_steps: Count
    outer_lr: Positive
    outer_momentum: Fraction


def check_keywords(wrapper: type, given: Iterable[str]) -> None:
    """`connect` would refuse them too, but knows nothing of those that the wrapper has itself."""
    parameters = [p for f in (wrapper, connect) for p in inspect.signature(f).parameters.values()]
    known = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} | {*Options.__annotations__}
    for key in given:
        if key in ("state", "position"):
            raise ConfigError(
                f"the optimizer sets {key} itself; use its track() and load_state_dict()"
            )
        if key not in known:
            guess = nearest(key, known | {"url"}, cutoff=0.6)
            hint = f"; did you mean {guess}?" if guess else ""
            raise ConfigError(f"{wrapper.__name__} has no keyword {key}{hint}")
