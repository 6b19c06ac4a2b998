"""All that a joiner needs of a model and its optimizer. This is the peer's `state`."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer

from gradnet.errors import ConfigError, StateError
from gradnet.torch.buffers import ModelBuffers
from gradnet.torch.hyper import hyper_of, set_hyper, settings_in
from gradnet.torch.slots import load_slots, slots_of
from gradnet.torch.tracked import Tracked

log = logging.getLogger("gradnet.torch")


class Replica:
    def __init__(self, optimizer: Optimizer, model: nn.Module, tracked: Tracked) -> None:
        self.optimizer = optimizer
        self.tracked = tracked
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        """Frozen ones too: they may be unfrozen, and a run's names are fixed."""
        known = set(self.parameters.values())
        others = (parameter for parameter in self._optimized() if parameter not in known)
        self.parameters |= {f"(outside the model) {n}": p for n, p in enumerate(others)}
        if any(map(nn.parameter.is_lazy, self.parameters.values())):
            raise ConfigError("the model has lazy parameters; run one batch through it first")
        self.buffers = ModelBuffers(model)
        self._updating = self._warned = False
        self._hooks = [
            model.register_load_state_dict_post_hook(_Adopt(self.buffers)),  # type: ignore[no-untyped-call]
            optimizer.register_step_pre_hook(self._warn_if_bypassed),
        ]

    def unhook(self) -> None:
        """Leave the model and the optimizer as they were found."""
        for hook in self._hooks:
            hook.remove()

    def update(self) -> None:
        """Let the optimizer step on what is in `.grad`."""
        self._updating = True
        try:
            self.optimizer.step()
        finally:
            self._updating = False

    def trained(self) -> dict[str, Tensor]:
        """The parameters that the optimizer has now."""
        optimized = set(self._optimized())
        trained = {name: p for name, p in self.parameters.items() if p in optimized}
        if len(trained) < len(optimized):
            raise ConfigError("a parameter that is added to the optimizer must be in the model")
        return trained

    def kind(self) -> dict[str, str]:
        return {
            "the wrapper": "DistributedOptimizer",
            "the optimizer": type(self.optimizer).__name__,
        }

    def facets(self) -> dict[str, str]:
        """What tells this job from another, if the user has named neither.

        They must be the same on every machine and at every step. So the settings come from the
        optimizer's `defaults`: schedulers and checkpoints change only its parameter groups.
        """
        shapes = sorted((name, tuple(tensor.shape)) for name, tensor in self.parameters.items())
        count = sum(tensor.numel() for tensor in self.parameters.values())
        layout = xxhash.xxh3_64_hexdigest(repr(shapes).encode())[:8]
        facets = self.kind() | {"the model": f"{count:,} parameters in layout {layout}"}
        for key, value in settings_in(self.optimizer.defaults).items():
            # Six digits are the same whether a rate is a float or a float32 tensor.
            numbers = value if isinstance(value, tuple) else (value,)
            shown = (f"{n:g}" if type(n) in (int, float) else repr(n) for n in numbers)
            facets[f"the optimizer's {key}"] = ", ".join(shown)
        return facets

    def state_dict(self) -> dict[str, Any]:
        own = {"hyper": hyper_of(self.optimizer), "tracked": self.tracked.state_dict()}
        return {"optimizer": slots_of(self.optimizer)} | own | self._compared_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check(state)
        set_hyper(self.optimizer, state["hyper"])
        with torch.no_grad():
            for name, parameter in self.parameters.items():
                parameter.copy_(state["parameters"][name])
        self.buffers.apply({}, state["buffers"])
        load_slots(self.optimizer, state["optimizer"])
        self.tracked.load_state_dict(state["tracked"])

    def _compared_state(self) -> dict[str, Any]:
        """What must not drift. A commit carries the hyperparameters, and loss scales may differ."""
        return {
            "build": self._build(),
            "parameters": self.parameters,
            "buffers": self.buffers.agreed,
            "optimizer": slots_of(self.optimizer),
        }

    def _build(self) -> dict[str, str]:
        """What must match before a state is loaded. An optimizer's state is keyed by position."""
        build = self.kind()
        for name, parameter in self.parameters.items():
            build[f"parameter {name!r}"] = f"{parameter.dtype} {tuple(parameter.shape)}"
        build |= {f"buffer {name!r}": "there" for name in self.buffers.agreed}
        names = {parameter: name for name, parameter in self.trained().items()}
        for number, group in enumerate(self.optimizer.param_groups):
            for place, parameter in enumerate(group["params"]):
                build[f"entry {place} of parameter group {number}"] = repr(names[parameter])
        return build

    def _check(self, state: object) -> None:
        if not isinstance(state, Mapping) or "build" not in state:
            raise StateError("the run's peers aren't PyTorch optimizers")
        ours, theirs = self._build(), state["build"]
        for what in theirs | ours:
            if (here := ours.get(what, "missing")) != (there := theirs.get(what, "missing")):
                raise StateError(f"{what} is {here} on this peer, but {there} in the run")

    def _warn_if_bypassed(self, *_: object) -> None:
        if not (self._updating or self._warned):
            self._warned = True
            log.warning(
                "step() was called on the %s itself, so this peer trains alone while the others "
                "wait. Call it on the wrapper: optimizer = DistributedOptimizer(optimizer, model)",
                type(self.optimizer).__name__,
            )

    def _optimized(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


class _Adopt:
    """A hook, so that buffers which the user loads aren't taken for a forward pass's changes."""

    def __init__(self, buffers: ModelBuffers | None = None) -> None:
        self._buffers = buffers

    def __call__(self, *_: object) -> None:
        if self._buffers:
            self._buffers.adopt()

    def __reduce__(self) -> tuple[type["_Adopt"], tuple[()]]:
        return _Adopt, ()  # A copy of the model, as for a moving average, is no replica.
