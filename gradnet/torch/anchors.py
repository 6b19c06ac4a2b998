"""DiLoCo's state: the group's weights at the start of the round, and the outer momentum."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradnet.errors import StateError
from gradnet.tensors.layout import Array
from gradnet.torch.backward import as_floats, norms
from gradnet.torch.outer_tuner import OuterTuner
from gradnet.torch.replica import ModelHook, Replica
from gradnet.torch.staging import gradient_for
from gradnet.torch.tracked import Tracked

_REPLACED = 0.9
"""Between rounds, a tensor counts as loaded if this fraction of it has changed by any means."""


class AnchoredReplica(Replica):
    """An anchor is the group's value of a parameter at the last exchange."""

    def __init__(
        self, optimizer: Optimizer, model: nn.Module, tracked: Tracked, local_steps: int
    ) -> None:
        super().__init__(optimizer, model, tracked)
        self._local_steps = local_steps
        self.anchors: dict[str, Tensor] = {}
        """For each parameter that is or was trained, on its device and in at least float32."""
        self.momenta: dict[str, Tensor] = {}
        self.tuner = OuterTuner()
        self._before_load: list[float] | None = None  # The weights' norms before the loop's load.
        self._resumed = False  # The anchors were loaded, so loaded weights go with them.
        for module in (model, *model.children()):
            if not isinstance(module, torch.jit.ScriptModule):
                hook = ModelHook(self._loading)
                self._hooks.append(module.register_load_state_dict_pre_hook(hook))  # type: ignore[no-untyped-call]

    def refresh(self) -> bool:
        """A parameter that is replaced starts without an anchor or a momentum."""
        before = self.parameters
        if changed := super().refresh():
            kept = {name for name, p in self.parameters.items() if before.get(name) is p}
            self.anchors, self.momenta = (
                {n: t for n, t in each.items() if n in kept and t.shape == before[n].shape}
                for each in (self.anchors, self.momenta)
            )
        return changed

    @torch.no_grad()
    def follow_loads(self, between_rounds: bool) -> bool:
        """Start from any weights that the loop has put in the model. Returns whether it has.

        Otherwise the jump would count as training. It is no jump if the loop has swapped the old
        weights back in, or if a forward pass has changed some entries, as `max_norm` does.
        """
        before, resumed = self._before_load, self._resumed
        self._before_load, self._resumed = None, False
        loaded = before is not None and before != self._norms() and (between_rounds or not resumed)
        if not (loaded or between_rounds):
            return False
        moved = False
        for name, anchor in self.anchors.items():
            parameter = self.parameters[name]
            if torch.equal(parameter, rounded := anchor.to(parameter.dtype)):
                continue
            # An optimizer's `eval()` and `train()` leave rounding errors, perhaps on one peer.
            noise = 8 * torch.finfo(anchor.dtype).eps * rounded.abs().max()
            differs = (parameter - rounded).abs() > noise
            if differs.sum() > (0 if loaded else _REPLACED * differs.numel()):
                anchor.copy_(torch.where(parameter == rounded, anchor, parameter))
                moved = True
        return moved

    def anchor(self) -> None:
        """Call before each local update."""
        for name, parameter in self.trained().items():
            trained = parameter.requires_grad or parameter.grad is not None
            if trained and name not in self.anchors:
                self._anchor(name)

    @torch.no_grad()
    def moves(self) -> dict[str, Tensor | None]:
        """The outer gradient. A parameter that hasn't moved has none."""
        moves: dict[str, Tensor | None] = {}
        for name, anchor in self.anchors.items():
            move = anchor.to(self.parameters[name].dtype).to(anchor.dtype) - self.parameters[name]
            moves[name] = move if move.any() else None
        return moves

    @torch.no_grad()
    def outer_step(self, tensors: Mapping[str, Array | None], rate: float, beta: float) -> None:
        """SGD with Nesterov momentum, as PyTorch defines it. The next round starts from there."""
        for name, array in tensors.items():
            if array is not None:
                anchor = self.anchors[name] if name in self.anchors else self._anchor(name)
                gradient = gradient_for(anchor, array)
                if name not in self.momenta:
                    self.momenta[name] = torch.zeros_like(anchor)
                momentum = self.momenta[name].mul_(beta).add_(gradient)
                anchor.add_(gradient.add_(momentum, alpha=beta), alpha=-rate)
        for name, anchor in self.anchors.items():
            self.parameters[name].data.copy_(anchor)  # The loop may hold a graph on it.

    def load_outer(self, anchors: Mapping[str, Tensor], momenta: Mapping[str, Tensor]) -> None:
        for name, tensor in (*anchors.items(), *momenta.items()):
            if name not in self.parameters or self.parameters[name].shape != tensor.shape:
                raise StateError(f"the model has no parameter {name!r} of {tuple(tensor.shape)}")
        self.anchors, self.momenta = (
            {name: self._like(name).copy_(tensor) for name, tensor in tensors.items()}
            for tensors in (anchors, momenta)
        )
        self._resumed = True

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check(state)
        super().load_state_dict({**state, "parameters": state["parameters"] | state["anchors"]})
        self.load_outer(state["anchors"], state["momenta"])
        self.tuner.load_state_dict(state["tuner"])

    def kind(self) -> dict[str, str]:
        return super().kind() | {"the wrapper": "DiLoCo", "local_steps": str(self._local_steps)}

    def _compared_state(self) -> dict[str, Any]:
        """The inner optimizer's state is each peer's own, though a joiner starts from a donor's."""
        return {
            "build": self._build(),
            "parameters": {n: p for n, p in self.parameters.items() if n not in self.anchors},
            "buffers": self.buffers.agreed,
            "anchors": self.anchors,
            "momenta": self.momenta,
            "tuner": self.tuner.shared_state(),
        }

    def _loading(self) -> None:
        if self._before_load is None:
            self._before_load = self._norms()

    def _norms(self) -> list[float]:
        return as_floats(norms(self.parameters[name] for name in self.anchors))

    def _anchor(self, name: str) -> Tensor:
        self.anchors[name] = self._like(name).copy_(self.parameters[name].detach())
        return self.anchors[name]

    def _like(self, name: str) -> Tensor:
        parameter = self.parameters[name]
        return torch.empty_like(
            parameter, dtype=torch.promote_types(parameter.dtype, torch.float32)
        )
