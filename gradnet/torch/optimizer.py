"""Any optimizer, fed the group's gradient."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from gradnet.errors import ConfigError
from gradnet.peer.inner import clipped_norm
from gradnet.settings.base import Settings
from gradnet.settings.values import Count, Positive
from gradnet.torch.base import GroupOptimizer, check_keywords, evaluate
from gradnet.torch.hyper import hyper_of, using
from gradnet.torch.replica import Replica
from gradnet.torch.session import Update
from gradnet.torch.staging import all_finite, gradient_for


class _OptimizerConfig(Settings):
    max_grad_norm: Positive | None
    accumulation_steps: Count


@dataclass
class _StepState:
    """What the wrapper remembers between the calls of one step."""

    sums: dict[str, tuple[Tensor, torch.dtype]] = field(default_factory=dict)
    """Weighted sums of the batches' gradients in at least float32, each with its own dtype."""
    sparse: set[str] = field(default_factory=set)  # Parameters whose gradients are sparse.
    synchronized: bool = False
    """Between `synchronize` and `step`."""
    update: Update | None = None
    """The one whose gradient is in `.grad`."""
    calls_synchronize: bool | None = None
    """The caller uses `synchronize`, so it must see every gradient. `None` before any step."""
    grad_norm: float | None = None

    def accumulate(self, gradients: Mapping[str, Tensor], weight: float) -> None:
        for name, gradient in gradients.items():
            if name not in self.sums:
                wide = torch.promote_types(gradient.dtype, torch.float32)
                zeros = torch.zeros(gradient.shape, dtype=wide, device=gradient.device)
                self.sums[name] = (zeros, gradient.dtype)
            total = self.sums[name][0]
            total.add_(gradient.to(total.dtype), alpha=weight)

    def take_means(self, weight: float) -> dict[str, Tensor]:
        sums, self.sums = self.sums, {}
        return {name: total.div_(weight).to(dtype) for name, (total, dtype) in sums.items()}


class DistributedOptimizer(GroupOptimizer):
    """Makes `optimizer` step on the gradient of all peers' batches. Joins the run when made.

    Args:
        optimizer: Any that needs one gradient for one update.
        model: The module whose parameters it has. Its buffers are kept equal too.
        url: The coordinator. Further keywords are those of `gradnet.connect`.
        max_grad_norm: Clip the group's gradient to this L2 norm.
        accumulation_steps: Hand in once for this many calls of `step`. With the coordinator's
            `target_weight` it goes on accumulating until the group has that weight.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        url: str | None = None,
        *,
        max_grad_norm: float | None = None,
        accumulation_steps: int = 1,
        **options: Any,
    ) -> None:
        check_keywords(DistributedOptimizer, options)
        self._config = _OptimizerConfig(
            max_grad_norm=max_grad_norm, accumulation_steps=accumulation_steps
        )
        self._step_state = _StepState()
        super().__init__(optimizer, model, Replica, url, options)

    @property
    def grad_norm(self) -> float | None:
        """The L2 norm of the group's last gradient, before clipping."""
        return self._step_state.grad_norm

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        weight: SupportsFloat | None = None,
        scalars: Mapping[str, SupportsFloat] | None = None,
    ) -> Any:
        """Hand in the gradients, apply the group's, and then any steps that this peer has missed.

        So one call may make several updates, or none. Count progress by `global_step`.

        Args:
            closure: Called once, first. Its value is returned.
            weight: The samples or tokens over which the loss is a mean. It replaces what
                `add_weight` was given. By default that, else the size of the sampler's batch,
                else 1.
            scalars: Numbers such as the loss, whose means appear in the step's record.
        """
        loss, state = evaluate(closure), self._step_state
        if not state.synchronized:
            state.calls_synchronize = False
            self._contribute(weight, scalars)
        elif vars(self).get("grad_scale") is not None:
            raise ConfigError("call scaler.unscale_(optimizer) before optimizer.synchronize()")
        update, state.update, state.synchronized = state.update, None, False
        if update:
            self._step_optimizer(update)
        if update or not self._session.peer.current:
            self._catch_up()
        return loss

    def synchronize(
        self,
        *,
        weight: SupportsFloat | None = None,
        scalars: Mapping[str, SupportsFloat] | None = None,
    ) -> bool:
        """Put the group's gradient in `.grad`, for the next `step` to apply.

        Returns false, and sets `.grad` to `None`, if that `step` will make no update. All peers
        must change the gradient in the same way, and agree on whether to leave out `step`. So a
        peer that is behind is given one missed step for each call, while the group waits for it.
        Every call hands in anew, so make one for each batch.
        """
        state = self._step_state
        state.calls_synchronize, state.update, state.synchronized = True, None, False
        self._contribute(weight, scalars)
        if not state.update:
            self._inner.zero_grad()
        state.synchronized = True
        return state.update is not None and not state.update.result.skipped

    def zero_grad(self, set_to_none: bool = True) -> None:
        # The caller may have left out `step` after `synchronize`.
        self._step_state.update, self._step_state.synchronized = None, False
        super().zero_grad(set_to_none)

    def _contribute(
        self, weight: SupportsFloat | None, scalars: Mapping[str, SupportsFloat] | None
    ) -> None:
        session, state = self._session, self._step_state
        self._replica.tracked.follow()
        if (work := self._take_work(weight, scalars)) is None:
            return
        if not session.batches:  # Any earlier batches were dropped, as on loading a checkpoint.
            state.sums.clear()
        if work.padding:
            state.update = self._hand_in()
            self._set_gradients(state.update)
            return
        gradients = {n: p.grad for n, p in self._replica.trained().items() if p.grad is not None}
        state.sparse.update(name for name, gradient in gradients.items() if gradient.is_sparse)
        accumulating = self._config.accumulation_steps > 1 or session.peer.has_target
        finite = self._unscale(list(gradients.values()))
        if finite and (state.calls_synchronize or accumulating):  # Else reducers check it.
            finite = all_finite(list(gradients.values()))
        self._add(work, finite)
        if finite and work.weight and accumulating:
            state.accumulate(gradients, work.weight)
        if session.ready(self._config.accumulation_steps):
            state.update = self._hand_in(None if accumulating else gradients)
            self._set_gradients(state.update)

    def _hand_in(self, gradients: Mapping[str, Tensor] | None = None) -> Update:
        state = self._step_state
        note = {
            "hyper": hyper_of(self._inner),
            "max_grad_norm": self._config.max_grad_norm,
            "sparse": sorted(state.sparse),
        }
        tensors = state.take_means(self._session.weight) if gradients is None else gradients
        update = self._session.exchange(tensors, note)
        if state.calls_synchronize:
            self._session.peer.ask_to_be_awaited()
        return update

    @property
    def _may_sit_out(self) -> bool:
        return self._step_state.calls_synchronize is False

    def _catch_up(self) -> None:
        if self._may_sit_out:
            super()._catch_up()

    def _apply_unseen(self, update: Update) -> None:
        self._counts.added_weight = 0.0  # Those batches' gradients are about to be overwritten.
        self._session.discard_work()
        self._set_gradients(update)
        self._step_optimizer(update)
        self._inner.zero_grad()  # The caller may not do so before its next backward pass.

    @torch.no_grad()
    def _set_gradients(self, update: Update) -> None:
        result, note, factor = update.result, update.note, 1.0
        if not result.skipped:
            self._step_state.grad_norm = result.grad_norm
            self._step_state.sparse.update(note["sparse"])  # Our note may be the next step's.
            if bound := note["max_grad_norm"]:  # By the commit's norm, which is the same for all.
                factor = min(1.0, bound / (clipped_norm(result) + 1e-6))
        for name, parameter in self._replica.trained().items():
            if (array := update.tensors.get(name)) is None:
                parameter.grad = None
                continue
            gradient = gradient_for(parameter, array)
            if factor < 1:
                gradient.mul_(factor)
            sparse = name in note["sparse"] or isinstance(self._inner, SparseAdam)
            parameter.grad = gradient.to_sparse(1) if sparse else gradient

    def _step_optimizer(self, update: Update) -> None:
        if not update.result.skipped:
            with using(self._inner, update.note["hyper"]) as differing:
                self._replica.update()
            if differing:
                self._warn_once(
                    "step %d is applied with another peer's learning rate or other settings. If a "
                    "scheduler moves them, call optimizer.track(scheduler=scheduler)",
                    update.result.step,
                )
        self._replica.tracked.follow()
