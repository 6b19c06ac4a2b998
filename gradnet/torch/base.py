"""What `DistributedOptimizer` and `DiLoCo` share: being an optimizer, and being a peer."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, SupportsFloat

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from gradnet.errors import ConfigError, StateError
from gradnet.formats import check_version
from gradnet.peer.arguments import check_scalars, check_weight
from gradnet.peer.lease import Lease
from gradnet.peer.position import restored
from gradnet.peer.state import Stateful
from gradnet.torch.lifetime import Lifetime, end_earlier
from gradnet.torch.replica import Replica
from gradnet.torch.session import Session, Update
from gradnet.torch.tracked import Tracked

log = logging.getLogger("gradnet.torch")

VERSION = 1
"""Of the "gradnet" entry in `state_dict()`, which docs/pytorch.md describes."""

_HOPELESS = 16  # After so many overflows in a row, the batch is to blame and not the loss scale.


@dataclass
class Batch:
    """What one call of `step` stands for."""

    weight: float
    leases: list[Lease]
    scalars: dict[str, float]
    padding: bool = False
    """A sampler gave it only so that the caller would take part in the step."""


@dataclass
class _Tally:
    weight: float = 0.0
    calls: int = 0
    overflows: int = 0
    warned_behind: bool = False


class GroupOptimizer(Optimizer):
    """Frameworks wrap optimizers in proxies, so nothing here assigns to `self` after `__init__`."""

    _step_supports_amp_scaling = True  # GradScaler then calls `step` also after an overflow.

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        make_replica: Callable[[Optimizer, nn.Module, Tracked], Replica],
        url: str | None,
        options: dict[str, Any],
    ) -> None:
        if not isinstance(optimizer, Optimizer) or not isinstance(model, nn.Module):
            raise ConfigError(f"{type(self).__name__} takes an optimizer, and then its model")
        if isinstance(optimizer, LBFGS):
            raise ConfigError("LBFGS needs several gradients for one update, and a step gives one")
        if isinstance(optimizer, GroupOptimizer):
            raise ConfigError("this optimizer is a peer already")
        self._inner = optimizer
        self._tally = _Tally()
        # The peer holds the replica, and that must not hold this wrapper, nor its schedulers.
        ref = weakref.ref(self)
        self._tracked = Tracked(optimizer, lambda: getattr(ref(), "global_step", 0))
        # Compiling is each machine's own choice, and mustn't change the parameters' names.
        model = getattr(model, "_orig_mod", model)
        end_earlier(model)
        self._replica = make_replica(optimizer, model, weakref.proxy(self._tracked))
        try:
            self._session = Session(self._replica, url, options)
        except BaseException:
            self._replica.hook.remove()
            raise
        seat = url, options.get("name")
        self._lifetime = Lifetime(self, model, seat, self._session.close)

    # Being a peer

    @property
    def global_step(self) -> int:
        """How many of the run's steps this model has behind it. The same count on every peer."""
        return self._session.peer.step

    @property
    def epoch(self) -> int:
        """With a `LeaseSampler`: how many epochs the group has completed."""
        return self._session.peer.epoch

    @property
    def name(self) -> str:
        """This peer's name in the run."""
        return self._session.peer.name

    def track(self, **objects: Stateful) -> None:
        """Add objects with `state_dict()` and `load_state_dict()` to joiners and checkpoints.

        A learning-rate scheduler is kept at `global_step` from now on, whether or not the caller
        steps it too.
        """
        for name, thing in objects.items():
            self._replica.tracked.add(name, thing)

    def add_weight(self, weight: SupportsFloat) -> None:
        """Count one batch towards the next `step`, for loops in which a framework calls that."""
        self._tally.weight += check_weight(weight)
        self._tally.calls += 1

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        """Let the group go on while this peer evaluates or saves. It catches up afterwards.

        Not so before its first `step`, or in a loop that calls `synchronize`: there the following
        steps do that.
        """
        with self._session.peer.away():
            yield
        self._catch_up()
        able = self._may_sit_out and self._session.exchanged
        if not (able or self._session.current or self._tally.warned_behind):
            self._tally.warned_behind = True
            log.warning(
                "the model is still behind the group's after away(). Before the first step, and "
                "in a loop that calls synchronize(), it catches up only in the steps that follow"
            )

    def close(self) -> None:
        """Leave the run in good order. Closing again does nothing."""
        self._lifetime.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Being an optimizer

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, with the place in the run and the tracked objects added."""
        ours = {
            "version": VERSION,
            "position": self._session.peer.position,
            "tracked": self._replica.tracked.state_dict(),
        }
        return {**self._inner.state_dict(), "gradnet": ours | self._saved()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a checkpoint. Load the model's as well, before the next `step`."""
        self._succeed()
        ours = state_dict.get("gradnet")
        if ours is not None:
            _check_saved(ours)
            _check_counting(ours.get("local_steps"), self._saved().get("local_steps"))
        self._inner.load_state_dict({k: v for k, v in state_dict.items() if k != "gradnet"})
        self._replica.buffers.expect_checkpoint()
        if ours is not None:
            self._replica.tracked.load_state_dict(ours["tracked"])
            self._session.resume(ours["position"])
            self._restore(ours)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    def __getattr__(self, name: str) -> Any:
        """`param_groups`, `state`, `defaults` and the hooks are the wrapped optimizer's."""
        if name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(f"a {type(self).__name__} is a live peer; save its state_dict() instead")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._inner!r})"

    # For subclasses

    def _apply(self, update: Update) -> None:
        raise NotImplementedError

    def _hand_in(self) -> Update:
        raise NotImplementedError

    def _saved(self) -> dict[str, Any]:
        return {}

    def _restore(self, saved: Mapping[str, Any]) -> None:
        pass

    @property
    def _may_sit_out(self) -> bool:
        """Whether steps may be applied without the caller's loop seeing them."""
        return True

    def _succeed(self) -> None:
        """Join again if a predecessor has left: it may have been the last to hold the state."""
        if self._lifetime.sweep():
            self._session.rejoin()

    def _catch_up(self) -> None:
        for update in self._session.missed():
            self._apply(update)

    def _sit_out(self) -> None:
        """Take part in a step without a further batch."""
        self._apply(self._hand_in())
        self._catch_up()

    def _batch(
        self, weight: SupportsFloat | None, scalars: Mapping[str, SupportsFloat] | None
    ) -> Batch | None:
        """The caller's work since the last step, unless its samples have gone to other peers."""
        detached = {
            k: v.detach() if isinstance(v, Tensor) else v for k, v in (scalars or {}).items()
        }
        numbers = check_scalars(detached)
        self._succeed()
        total, calls = self._tally.weight, self._tally.calls
        if weight is not None:
            total, calls = check_weight(weight), calls or 1
        self._tally.weight, self._tally.calls = 0.0, 0
        if self._session.take_padding():
            return Batch(0.0, [], {}, padding=True)
        leases = self._session.take_leases(calls or 1)
        if leases is None:
            return None
        return Batch(total if calls else sum(map(len, leases)) or 1.0, leases, numbers)

    def _unscale(self, gradients: list[Tensor]) -> bool:
        """Undo GradScaler's scale, if it is calling and hasn't. False if it saw an overflow."""
        scale, found_inf = vars(self).get("grad_scale"), vars(self).get("found_inf")
        if found_inf is not None and found_inf:
            return False
        if scale is not None:
            inverse = scale.double().reciprocal().float()
            for gradient in gradients:
                gradient.mul_(inverse.to(gradient.device))
        return True

    def _note_overflow(self, batch: Batch, finite: bool) -> None:
        """A batch that overflowed takes part with weight 0, and its samples come round again."""
        self._tally.overflows = 0 if finite else self._tally.overflows + 1
        if not finite:
            self._replica.buffers.mend()
            self._session.peer.release(batch.leases, failed=self._tally.overflows >= _HOPELESS)
            batch.weight, batch.leases = 0.0, []


def _check_saved(saved: object) -> None:
    if not isinstance(saved, Mapping) or "version" not in saved:
        raise StateError('the checkpoint\'s "gradnet" entry is not what state_dict() gave')
    check_version("the checkpoint", saved["version"], VERSION, StateError)
    for key in ("position", "tracked"):
        if not isinstance(saved.get(key), Mapping):
            raise StateError(f"the checkpoint is damaged: it lacks {key!r}")
    restored(saved["position"])


def _check_counting(saved: int | None, ours: int | None) -> None:
    """A step of the run is `local_steps` of `global_step`, so another count would move that."""
    if saved != ours:
        there, here = (
            f"DiLoCo with local_steps={steps}" if steps else "DistributedOptimizer"
            for steps in (saved, ours)
        )
        raise StateError(
            f"the checkpoint is from {there}, which counts steps otherwise than {here}. Resume "
            'with the same, or delete its "gradnet" entry to begin a new run from it at step 0'
        )


def evaluate(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return closure() if closure else None
