"""DiLoCo (Douillard et al., 2023): many local steps for each exchange."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradnet.errors import StateError
from gradnet.settings.base import Settings
from gradnet.settings.values import Count, Fraction, Positive
from gradnet.torch.base import GroupOptimizer, check_keywords, evaluate
from gradnet.torch.replica import Replica
from gradnet.torch.session import Update
from gradnet.torch.staging import all_finite, gradient_for
from gradnet.torch.tracked import Tracked

log = logging.getLogger("gradnet.torch")


class _DiLoCoConfig(Settings):
    max_grad_norm: Positive | None
    local_steps: Count
    outer_lr: Positive
    outer_momentum: Fraction


class _AnchoredReplica(Replica):
    """An anchor is the group's value of a parameter at the last exchange."""

    def __init__(
        self, optimizer: Optimizer, model: nn.Module, tracked: Tracked, local_steps: int
    ) -> None:
        super().__init__(optimizer, model, tracked)
        self._local_steps = local_steps
        self.anchors: dict[str, Tensor] = {}
        """For each parameter that is or was trained, on its device and in at least float32."""
        self.momenta: dict[str, Tensor] = {}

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
    def outer_step(self, update: Update) -> None:
        """SGD with Nesterov momentum, as PyTorch defines it. The next round starts from there."""
        for name, array in update.tensors.items():
            if array is not None:
                anchor = self.anchors[name] if name in self.anchors else self._anchor(name)
                gradient, beta = gradient_for(anchor, array), update.note["momentum"]
                if name not in self.momenta:
                    self.momenta[name] = torch.zeros_like(anchor)
                momentum = self.momenta[name].mul_(beta).add_(gradient)
                anchor.add_(gradient.add_(momentum, alpha=beta), alpha=-update.note["lr"])
        for name, anchor in self.anchors.items():
            self.parameters[name].copy_(anchor)

    def load_outer(self, anchors: Mapping[str, Tensor], momenta: Mapping[str, Tensor]) -> None:
        for name, tensor in (*anchors.items(), *momenta.items()):
            if name not in self.parameters or self.parameters[name].shape != tensor.shape:
                raise StateError(f"the model has no parameter {name!r} of {tuple(tensor.shape)}")
        self.anchors, self.momenta = (
            {name: self._like(name).copy_(tensor) for name, tensor in tensors.items()}
            for tensors in (anchors, momenta)
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check(state)
        super().load_state_dict({**state, "parameters": state["parameters"] | state["anchors"]})
        self.load_outer(state["anchors"], state["momenta"])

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
        }

    def _anchor(self, name: str) -> Tensor:
        self.anchors[name] = self._like(name).copy_(self.parameters[name].detach())
        return self.anchors[name]

    def _like(self, name: str) -> Tensor:
        parameter = self.parameters[name]
        return torch.empty_like(
            parameter, dtype=torch.promote_types(parameter.dtype, torch.float32)
        )


class DiLoCo(GroupOptimizer):
    """Lets `optimizer` make `local_steps` updates, and then averages the change in the weights.

    An outer optimizer applies that average: SGD with Nesterov momentum. Joins the run when made.

    Args:
        optimizer: The inner one, usually AdamW.
        model: The module whose parameters it has.
        url: The coordinator. Further keywords are those of `gradnet.connect`.
        local_steps: The calls of `step` in a round. With the coordinator's `target_weight` a round
            goes on until the group has trained on that weight.
        max_grad_norm: Clip each local gradient to this L2 norm.
    """

    _replica: _AnchoredReplica

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        url: str | None = None,
        *,
        local_steps: int,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        check_keywords(DiLoCo, options)
        self._config = _DiLoCoConfig(
            local_steps=local_steps,
            outer_lr=outer_lr,
            outer_momentum=outer_momentum,
            max_grad_norm=max_grad_norm,
        )
        replica = partial(_AnchoredReplica, local_steps=self._config.local_steps)
        super().__init__(optimizer, model, replica, url, options)

    @property
    def global_step(self) -> int:
        """Local steps, with `local_steps` for each round. Models are equal at its multiples."""
        length = self._config.local_steps
        return self._session.peer.step * length + min(self._session.batches, length - 1)

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        weight: SupportsFloat | None = None,
        scalars: Mapping[str, SupportsFloat] | None = None,
    ) -> Any:
        """Make a local update, and at the end of a round the exchange.

        The arguments are those of `DistributedOptimizer.step`. A peer that joins, or finds that
        the round has ended without it, goes on from the group's next weights.
        """
        loss, session, replica = evaluate(closure), self._session, self._replica
        replica.tracked.follow()
        if work := self._take_work(weight, scalars):
            parameters = [p for p in replica.trained().values() if p.grad is not None]
            gradients = [p.grad for p in parameters if p.grad is not None]
            finite = self._unscale(gradients) and all_finite(gradients)
            replica.anchor()
            if finite:
                if self._config.max_grad_norm:
                    nn.utils.clip_grad_norm_(parameters, self._config.max_grad_norm)
                replica.update()
            self._add(work, finite)
        if not session.peer.current or (work and session.ready(self._config.local_steps)):
            self._sit_out()
        replica.tracked.follow()
        return loss

    def close(self) -> None:
        """Leave the run. The local steps of an unfinished round stay in this model alone."""
        if self._session.batches and not self._lifetime.ended:
            log.warning(
                "the last %d local steps were never shared, so this model differs from the "
                "group's. Stop where global_step is a multiple of local_steps=%d",
                self._session.batches,
                self._config.local_steps,
            )
        super().close()

    def _hand_in(self) -> Update:
        self._replica.anchor()
        note = {"lr": self._config.outer_lr, "momentum": self._config.outer_momentum}
        return self._session.exchange(self._replica.moves(), note)

    def _sit_out(self) -> None:
        update = self._hand_in()
        # The donor gave its state at the end of a round. Hand in nothing for that round: training
        # through it now would keep the whole group waiting.
        while update.result.resynced:
            update = self._hand_in()
        self._apply_unseen(update)
        self._catch_up()

    def _apply_unseen(self, update: Update) -> None:
        self._session.discard_work()
        self._replica.outer_step(update)
        self._replica.tracked.follow()

    def _saved(self) -> dict[str, Any]:
        return {
            "local_steps": self._config.local_steps,
            "anchors": self._replica.anchors,
            "momenta": self._replica.momenta,
            "buffers": self._replica.buffers.agreed,
            "batches": self._session.batches,
            "weight": self._session.weight,
        }

    def _restore(self, saved: Mapping[str, Any]) -> None:
        self._replica.load_outer(saved["anchors"], saved["momenta"])
        if saved["batches"]:
            self._replica.buffers.resume(saved["buffers"])
        self._session.resume_round(saved["batches"], saved["weight"])
