"""All that a joiner needs of a model and its optimizer. This is the peer's `state`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradnet.errors import ConfigError, StateError
from gradnet.torch.buffers import Buffers
from gradnet.torch.hyper import hyper_of, set_hyper
from gradnet.torch.staging import laid_out_like
from gradnet.torch.tracked import Tracked


class Replica:
    def __init__(self, optimizer: Optimizer, model: nn.Module, tracked: Tracked) -> None:
        self.optimizer = optimizer
        self.tracked = tracked
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        """The model's, also frozen ones: a run's names are fixed, and they may thaw."""
        known = set(self.parameters.values())
        others = (parameter for parameter in self._optimized() if parameter not in known)
        self.parameters |= {f"(outside the model) {n}": p for n, p in enumerate(others)}
        if any(map(nn.parameter.is_lazy, self.parameters.values())):
            raise ConfigError("the model has lazy parameters; run one batch through it first")
        self.buffers = Buffers(model)
        self.hook = model.register_load_state_dict_post_hook(_Adopt(self.buffers))  # type: ignore[no-untyped-call]

    def trained(self) -> dict[str, Tensor]:
        """The parameters that the optimizer has now."""
        optimized = set(self._optimized())
        trained = {name: p for name, p in self.parameters.items() if p in optimized}
        if len(trained) < len(optimized):
            raise ConfigError("a parameter that is added to the optimizer must be in the model")
        return trained

    def state_dict(self) -> dict[str, Any]:
        own = {"hyper": hyper_of(self.optimizer), "tracked": self.tracked.state_dict()}
        return {"optimizer": self._optimizer_state()} | own | self._compared_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check(state["parameters"], self.parameters, "parameter")
        self._check(state["buffers"], self.buffers.agreed, "buffer")
        set_hyper(self.optimizer, state["hyper"])
        with torch.no_grad():
            for name, parameter in self.parameters.items():
                parameter.copy_(state["parameters"][name])
            for name, buffer in self.buffers.agreed.items():
                buffer.copy_(state["buffers"][name])
        self.buffers.restore()
        load_optimizer(self.optimizer, state["optimizer"])
        self.tracked.load_state_dict(state["tracked"])

    def _compared_state(self) -> dict[str, Any]:
        """What must not drift. A commit carries the hyperparameters, and loss scales may differ."""
        return {
            "parameters": self.parameters,
            "buffers": self.buffers.agreed,
            "optimizer": self._optimizer_state(),
        }

    def _optimizer_state(self) -> dict[str, Any]:
        return {k: v for k, v in self.optimizer.state_dict().items() if k != "param_groups"}

    def _optimized(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _check(self, theirs: Mapping[str, Tensor], ours: Mapping[str, Tensor], what: str) -> None:
        for name in sorted(theirs.keys() | ours.keys()):
            here, there = (_described(tensors.get(name)) for tensors in (ours, theirs))
            if here != there:
                raise StateError(f"{what} {name!r} is {here} on this peer, but {there} in the run")


def load_optimizer(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """Load all but the parameter groups, into tensors that keep no snapshot alive."""
    optimizer.load_state_dict({**state, "param_groups": optimizer.state_dict()["param_groups"]})
    for parameter, slots in optimizer.state.items():
        for key, value in slots.items() if isinstance(slots, dict) else ():
            if isinstance(value, Tensor):
                alike = value.dim() and value.shape == parameter.shape
                slots[key] = laid_out_like(parameter, value, copy=True) if alike else value.clone()


class _Adopt:
    """Buffers that the user loads into the model are no forward pass's change."""

    def __init__(self, buffers: Buffers | None = None) -> None:
        self._buffers = buffers

    def __call__(self, *_: object) -> None:
        if self._buffers:
            self._buffers.adopt()

    def __reduce__(self) -> tuple[type["_Adopt"], tuple[()]]:
        return _Adopt, ()  # A copy of the model, as for a moving average, is no replica.


def _described(tensor: Tensor | None) -> str:
    return "missing" if tensor is None else f"{tensor.dtype} {tuple(tensor.shape)}"
