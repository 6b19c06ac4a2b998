"""DiLoCo (Douillard et al., 2023): many local steps for each exchange."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, SupportsFloat

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradnet.peer.inner import clip_factor
from gradnet.settings.base import Settings
from gradnet.settings.values import Count, Fraction, Positive
from gradnet.tensors.torch_views import as_tensor
from gradnet.torch.anchors import AnchoredReplica
from gradnet.torch.arguments import Models, Optimizers, check_keywords, check_step_arguments
from gradnet.torch.backward import joint_norm
from gradnet.torch.base import GroupOptimizer, evaluate
from gradnet.torch.checkpoint import called_by_distributed_checkpoint
from gradnet.torch.optimizer_list import Turn, members_of, turn_of
from gradnet.torch.scaling import Scaling, scaled_by, set_gradients
from gradnet.torch.session import Update
from gradnet.torch.staging import all_finite

log = logging.getLogger("gradnet.torch")

_PAPERS_RATE = 0.7


class _DiLoCoConfig(Settings):
    max_grad_norm: Positive | None
    local_steps: Count
    outer_lr: Positive | None
    outer_momentum: Fraction | None
    """`None` here, and in a commit's note, means that the tuner finds the value."""


class DiLoCo(GroupOptimizer):
    """Lets `optimizer` make `local_steps` updates, and then averages the change in the weights.

    An outer optimizer applies that average: SGD with Nesterov momentum. Joins the run when made.

    Args:
        optimizer: The inner one, usually AdamW; or a list of them.
        model: The module whose parameters they have, or a list of modules.
        url: The coordinator. Further keywords are those of `gradnet.connect`.
        local_steps: The calls of `step` in a round. With the coordinator's `target_weight` a round
            goes on until the group has trained on that weight.
        outer_lr: The outer optimizer's rate. With a number for the momentum it is 0.7 by default.
        outer_momentum: With "auto" the run finds it round by round, and any rate that isn't given.
        max_grad_norm: Clip each local gradient to this L2 norm.
        local_optimizers: Optimizers of other models, which each peer trains for itself.
    """

    _replica: AnchoredReplica

    def __init__(
        self,
        optimizer: Optimizers,
        model: Models,
        url: str | None = None,
        *,
        local_steps: int,
        outer_lr: float | None = None,
        outer_momentum: float | Literal["auto"] = "auto",
        max_grad_norm: float | None = None,
        local_optimizers: Sequence[Optimizer] = (),
        **options: Any,
    ) -> None:
        check_keywords(DiLoCo, options)
        momentum = None if outer_momentum == "auto" else outer_momentum
        self._config = _DiLoCoConfig(
            local_steps=local_steps,
            outer_lr=_PAPERS_RATE if outer_lr is None and momentum is not None else outer_lr,
            outer_momentum=momentum,
            max_grad_norm=max_grad_norm,
        )
        replica = partial(AnchoredReplica, local_steps=self._config.local_steps)
        self._outer_settings: tuple[float, float] | None = None
        super().__init__(optimizer, model, replica, url, options, local_optimizers, False)

    @property
    def global_step(self) -> int:
        """Local steps, with `local_steps` for each round. Models are equal at its multiples."""
        length = self._config.local_steps
        return self._session.membership.step * length + min(self._session.batches, length - 1)

    @property
    def outer_settings(self) -> tuple[float, float] | None:
        """The rate and momentum of the last outer step that this peer has applied."""
        return self._outer_settings

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        weight: SupportsFloat | None = None,
        scalars: Mapping[str, SupportsFloat] | None = None,
        only: Optimizers | None = None,
        **arguments: Any,
    ) -> Any:
        """Make a local update, and at the end of a round the exchange.

        The arguments are those of `DistributedOptimizer.step`. A peer that joins, or finds that
        the round has ended without it, goes on from the group's next weights.
        """
        session, replica = self._session, self._replica
        if called_by_distributed_checkpoint():
            return replica.update()
        turn = turn_of(self._inner, only)
        check_step_arguments(members_of(self._inner, turn), arguments)
        loss = evaluate(closure)
        self._begin_step()
        self._anchor()
        if work := self._take_work(weight, scalars):
            self._add(work, self._update_locally(turn, arguments))
            replica.count_turn(turn)
        if not session.peer.current or (work and session.ready(self._config.local_steps)):
            self._sit_out()
        replica.tracked.follow()
        self._tracked.untracked.end_call(resting=members_of(self._inner, ~turn))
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

    def _anchor(self) -> None:
        if self._replica.follow_loads(between_rounds=not self._session.batches):
            self._session.state_was_changed()
        self._replica.anchor()

    def _update_locally(self, turn: Turn, arguments: Mapping[str, Any]) -> bool:
        """Returns false, and changes nothing, if the gradient is not finite."""
        scaling, members = Scaling.of(self), members_of(self._inner, turn)
        parameters = self._replica.trained(turn)
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        gradients = scaling.unscaled(gradients, members)
        if scaling.overflow or not all_finite(list(gradients.values())):
            return False
        scale = None
        if scaling.scale is not None:
            norm = joint_norm(gradients.values())
            scale = set_gradients(parameters, gradients, norm)
        if bound := self._config.max_grad_norm:
            nn.utils.clip_grad_norm_(parameters.values(), bound * (scale or 1))
        if self._config.outer_momentum is None:
            self._show_to_tuner(parameters, members, scale or 1)
        with scaled_by(scale, members):
            self._replica.update(turn, arguments)
        return True

    def _show_to_tuner(
        self, parameters: Mapping[str, Tensor], members: Sequence[Optimizer], scale: float
    ) -> None:
        groups = [group for member in members for group in member.param_groups]
        ascending = {p for group in groups if group.get("maximize") for p in group["params"]}
        for name, parameter in parameters.items():
            if parameter.grad is not None:
                factor = (-1 if parameter in ascending else 1) / scale
                self._replica.tuner.add_gradient(name, parameter.grad, factor)

    def _hand_in(self) -> Update:
        self._anchor()
        config, replica = self._config, self._replica
        note = {
            "lr": config.outer_lr,
            "momentum": config.outer_momentum,
            "sat_out": replica.sat_out,
            **self._tracked.agreement.note(),
        }
        moves = replica.moves()
        measures = {"products": replica.tuner.measure(moves)}
        return self._session.exchange(moves, note, turn_of(self._inner), measures)

    def _sit_out(self) -> None:
        self._refresh()
        update = self._hand_in()
        # The donor gave its state at the end of a round. Hand in nothing for that round: training
        # through it now would keep the whole group waiting.
        while update.result.resynced:
            update = self._hand_in()
        self._apply_unseen(update)
        self._catch_up()

    def _apply_unseen(self, update: Update) -> None:
        self._session.discard_work()
        self._replica.tuner.begin_round()
        if not update.result.skipped:
            self._outer_settings = self._settings_for(update)
        self._replica.outer_step(update.tensors, *self._outer_settings or (0.0, 0.0))
        self._replica.sat_out = update.note.get("sat_out", self._replica.sat_out)
        self._replica.tracked.follow()
        if update.result.included:
            self._tracked.agreement.check_metrics(update.note)

    def _settings_for(self, update: Update) -> tuple[float, float]:
        """By the commit's note, so that they are the same on all peers."""
        rate, momentum = update.note["lr"], update.note["momentum"]
        if momentum is not None:
            return rate, momentum
        # A vote doesn't cover these, so a faulty peer could steer the outer step with them.
        products = None if self._session.peer.votes else update.means.get("products")
        delta = {name: as_tensor(a) for name, a in update.tensors.items() if a is not None}
        return self._replica.tuner.decide(products, delta, rate, clip_factor(update.result))

    def _saved(self) -> dict[str, Any]:
        return super()._saved() | {
            "local_steps": self._config.local_steps,
            "anchors": self._replica.anchors,
            "momenta": self._replica.momenta,
            "tuner": self._replica.tuner.state_dict(),
            "buffers": self._replica.buffers.agreed,
            "batches": self._session.batches,
            "weight": self._session.weight,
        }

    def _restore(self, saved: Mapping[str, Any]) -> None:
        super()._restore(saved)
        self._replica.load_outer(saved["anchors"], saved["momenta"])
        self._replica.tuner.load_state_dict(saved["tuner"])
        if saved["batches"]:
            self._replica.buffers.resume(saved["buffers"])
        self._session.resume_round(saved["batches"], saved["weight"])
