"""Several optimizers as one, so that the rest of the package deals with a single optimizer."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradnet.errors import ConfigError, StateError

Turn = int
"""Which optimizers a step is for: bit i stands for optimizer i."""

_STANDARD_KEYS = ("state", "param_groups")


class OptimizerList(Optimizer):
    """Its groups, its state and its `state_dict()` are those of `optimizers`, joined in order."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        each = [set(parameters_of(optimizer)) for optimizer in optimizers]
        if len(set[Tensor]().union(*each)) < sum(map(len, each)):
            raise ConfigError("two of the optimizers have a parameter in common; give it to one")
        self.defaults = {
            key: value
            for key, value in optimizers[0].defaults.items()
            if all(key in optimizer.defaults for optimizer in optimizers)
        }
        for call in ("step", "state_dict", "load_state_dict"):
            for when in ("pre", "post"):
                setattr(self, f"_optimizer_{call}_{when}_hooks", OrderedDict())
        self._patch_step_function()  # So that `step` runs the hooks.

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        for optimizer, part in zip(self.optimizers, self._split(groups), strict=True):
            optimizer.param_groups[:] = part

    @property
    def state(self) -> Any:
        return _JoinedState(self.optimizers)

    @state.setter
    def state(self, state: dict[Tensor, Any]) -> None:
        entries = dict(state)
        self.state.clear()
        self.state.update(entries)

    def step(self, closure: Callable[[], Any] | None = None, turn: Turn = -1, **more: Any) -> Any:
        for optimizer in members_of(self, turn):
            optimizer.step(**more)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ConfigError("with several optimizers, call add_param_group on the one that you mean")

    def state_dict(self) -> dict[str, Any]:
        """Parameters are numbered on from one optimizer to the next. All else is in `others`."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        state: dict[int, Any] = {}
        groups, others, first = [], [], 0
        for optimizer in self.optimizers:
            own = optimizer.state_dict()
            state |= {first + n: s for n, s in own["state"].items() if isinstance(n, int)}
            groups += _renumbered(own["param_groups"], first)
            rest = {key: value for key, value in own.items() if key not in _STANDARD_KEYS}
            named = {key: value for key, value in own["state"].items() if not isinstance(key, int)}
            others.append(rest | {"state": named} if named else rest)
            first += len(parameters_of(optimizer))
        joined: dict[str, Any] = {"state": state, "param_groups": groups}
        if any(others):
            joined["others"] = others
        for after in self._optimizer_state_dict_post_hooks.values():
            joined = after(self, joined) or joined
        return joined

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        # `torch.distributed.checkpoint` names the parameters, so go by their order.
        others = state_dict.get("others") or [{}] * len(self.optimizers)
        parts = self._split(state_dict["param_groups"])
        for optimizer, groups, rest in zip(self.optimizers, parts, others, strict=True):
            keys = [key for group in groups for key in group["params"]]
            numbers = {key: number for number, key in enumerate(keys)}
            state = {numbers[k]: s for k, s in state_dict["state"].items() if k in numbers}
            groups = [g | {"params": [numbers[key] for key in g["params"]]} for g in groups]
            own = {"state": state | rest.get("state", {}), "param_groups": groups}
            optimizer.load_state_dict(rest | own)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __repr__(self) -> str:
        return repr(self.optimizers)

    def _split(self, groups: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
        if len(groups) != (own := len(self.param_groups)):
            raise StateError(f"these optimizers have {own} parameter groups, not {len(groups)}")
        rest = iter(groups)
        return [[next(rest) for _ in optimizer.param_groups] for optimizer in self.optimizers]


class _JoinedState(MutableMapping[Any, Any]):
    """The optimizers' `state`s as one. A parameter's entry is in that of its own optimizer."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers

    def __getitem__(self, key: Any) -> Any:
        return self._home_of(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._home_of(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._home_of(key)[key]

    def __contains__(self, key: object) -> bool:
        return any(key in optimizer.state for optimizer in self._optimizers)

    def __iter__(self) -> Iterator[Any]:
        return (key for optimizer in self._optimizers for key in optimizer.state)

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self._optimizers)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401  # Indexing makes an entry.

    def _home_of(self, key: Any) -> dict[Any, Any]:
        holders = (each for each in self._optimizers if key in each.state)
        owners = (each for each in self._optimizers if key in set(parameters_of(each)))
        return (next(holders, None) or next(owners, self._optimizers[0])).state


def members_of(optimizer: Optimizer, turn: Turn = -1) -> list[Optimizer]:
    """The optimizers that the user gave, or those of them whose `turn` it is."""
    members = optimizer.optimizers if isinstance(optimizer, OptimizerList) else [optimizer]
    return [member for index, member in enumerate(members) if turn >> index & 1]


def turn_of(optimizer: Optimizer, only: Optimizer | Sequence[Optimizer] | None = None) -> Turn:
    members = members_of(optimizer)
    chosen = members if only is None else only if isinstance(only, list | tuple) else [only]
    if not chosen or not all(each in members for each in chosen):
        raise ConfigError("only= takes one of the optimizers that were wrapped, or a list of them")
    return sum(1 << index for index, member in enumerate(members) if member in chosen)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _renumbered(groups: list[dict[str, Any]], first: int) -> list[dict[str, Any]]:
    return [group | {"params": [first + n for n in group["params"]]} for group in groups]
