"""What `DistributedOptimizer` and `DiLoCo` share: being an optimizer, and being a peer."""

import contextlib
import inspect
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, SupportsFloat

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer

from gradnet.errors import ConfigError
from gradnet.errors.wording import hint
from gradnet.peer.arguments import check_scalars, check_weight
from gradnet.peer.blocking import connect
from gradnet.peer.caller_state import Stateful
from gradnet.peer.lease import Lease
from gradnet.peer.options import Options
from gradnet.torch.checkpoint import VERSION, check_entry
from gradnet.torch.lifetime import Lifetime, end_earlier, open_as
from gradnet.torch.replica import Replica
from gradnet.torch.session import Session, Update
from gradnet.torch.tracked import Tracked

log = logging.getLogger("gradnet.torch")

_MAX_OVERFLOWS = 16  # In a row. From then on the batch is to blame, and not the loss scale.


class LocalWork(NamedTuple):
    """The batches behind one call of `step`."""

    weight: float
    leases: list[Lease]
    scalars: dict[str, float]
    padding: bool = False
    """A sampler gave it only so that the caller would take part in the step."""


@dataclass
class _Counts:
    added_weight: float = 0.0
    added_batches: int = 0  # Calls of `add_weight` since the last `step`.
    overflows: int = 0  # In a row.
    warned: set[str] = field(default_factory=set)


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
        _check_wrapped(type(self).__name__, optimizer, model)
        self._inner = optimizer
        self._counts = _Counts()
        # The peer holds the replica. If that held this wrapper, it could never be collected.
        ref = weakref.ref(self)
        self._tracked = Tracked(optimizer, lambda _: getattr(ref(), "global_step", 0))
        # Compiling is each machine's own choice, and mustn't change the parameters' names.
        model = getattr(model, "_orig_mod", model)
        end_earlier(model)
        self._replica = make_replica(optimizer, model, weakref.proxy(self._tracked))
        identity = url, options.get("name")
        try:
            earlier_jobs = [lifetime.session.job for lifetime in open_as(identity)]
            self._session = Session(self._replica, url, options, earlier_jobs)
        except BaseException:
            self._replica.unhook()
            raise
        self._lifetime = Lifetime(self, model, identity, self._session)

    # Being a peer

    @property
    def global_step(self) -> int:
        """How many of the run's steps this model has behind it. The same count on every peer."""
        return self._session.peer.step

    @property
    def epoch(self) -> int:
        """With a `LeaseSampler`: how many epochs the group has completed."""
        if self._session.exchanged and not self._session.lent.has_sampler:
            self._warn_once(
                "optimizer.epoch counts only with a LeaseSampler, so a loop that waits for it "
                "won't end. Give the DataLoader batch_sampler=LeaseSampler(optimizer, dataset, "
                "batch_size) in place of its sampler, or stop by optimizer.global_step"
            )
        return self._session.peer.epoch

    @property
    def name(self) -> str:
        """This peer's name in the run."""
        return self._session.peer.name

    def track(self, /, **objects: Stateful) -> None:
        """Add objects with `state_dict()` and `load_state_dict()` to joiners and checkpoints.

        A learning-rate scheduler is kept at `global_step` from now on, whether or not the caller
        steps it too. So its schedule must be in steps, and not in epochs.
        """
        for name, thing in objects.items():
            self._replica.tracked.add(name, thing)

    def add_weight(self, weight: SupportsFloat) -> None:
        """Count one batch towards the next `step`, for loops in which a framework calls that."""
        self._counts.added_weight += check_weight(weight)
        self._counts.added_batches += 1
        self._session.lent.counted()

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        """Let the group go on while this peer evaluates or saves. It catches up afterwards.

        Before its first `step`, or in a loop that calls `synchronize`, it catches up only in the
        steps that follow.
        """
        with self._session.peer.away():
            yield
        self._catch_up()
        able = self._may_sit_out and self._session.exchanged
        if not (able or self._session.peer.current):
            self._warn_once(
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
        self._replace_predecessor()
        ours = state_dict.get("gradnet")
        if ours is not None:
            check_entry(ours, self._saved())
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

    def _apply_unseen(self, update: Update) -> None:
        """Apply a result whose gradient the caller's loop never sees."""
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

    def _warn_once(self, text: str, *arguments: object) -> None:
        if text not in self._counts.warned:
            self._counts.warned.add(text)
            log.warning(text, *arguments)

    def _replace_predecessor(self) -> None:
        """Join again if a dropped wrapper has left: it may have been the last with the state."""
        if self._lifetime.collect_predecessors() or self._session.under_earlier_job:
            self._session.rejoin()

    def _catch_up(self) -> None:
        for update in self._session.missed():
            self._apply_unseen(update)

    def _sit_out(self) -> None:
        """Take part in a step without a further batch."""
        self._apply_unseen(self._hand_in())
        self._catch_up()

    def _take_work(
        self, weight: SupportsFloat | None, scalars: Mapping[str, SupportsFloat] | None
    ) -> LocalWork | None:
        """The caller's work since the last step, or `None` if its samples have gone to others."""
        detached = {
            k: v.detach() if isinstance(v, Tensor) else v for k, v in (scalars or {}).items()
        }
        numbers = check_scalars(detached)
        self._replace_predecessor()
        self._session.announce_run()
        self._tracked.count_call()
        total, batches = self._counts.added_weight, self._counts.added_batches
        if weight is not None:
            total, batches = check_weight(weight), batches or 1
        self._counts.added_weight, self._counts.added_batches = 0.0, 0
        if self._session.lent.take_padding():
            return LocalWork(0.0, [], {}, padding=True)
        leases = self._session.lent.take(batches or 1)
        if leases is None:
            return None
        return LocalWork(total if batches else sum(map(len, leases)) or 1.0, leases, numbers)

    def _unscale(self, gradients: list[Tensor]) -> bool:
        """Undo the loss scale if GradScaler leaves that to us. False if it saw an overflow."""
        scale, found_inf = vars(self).get("grad_scale"), vars(self).get("found_inf")
        if found_inf is not None and found_inf:
            return False
        if scale is not None:
            inverse = scale.double().reciprocal().float()
            for gradient in gradients:
                gradient.mul_(inverse.to(gradient.device))
        return True

    def _add(self, work: LocalWork, finite: bool) -> None:
        """A batch that overflowed takes part with weight 0, and its samples come round again."""
        self._counts.overflows = 0 if finite else self._counts.overflows + 1
        if not finite:
            self._replica.buffers.undo_overflow()
            self._session.peer.release(work.leases, failed=self._counts.overflows >= _MAX_OVERFLOWS)
            work = work._replace(weight=0.0, leases=[])
        self._session.add_work(work.weight, work.leases, work.scalars)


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


def _check_wrapped(wrapper: str, optimizer: object, model: object) -> None:
    if not isinstance(optimizer, Optimizer) or not isinstance(model, nn.Module):
        raise ConfigError(f"{wrapper} takes an optimizer, and then its model")
    if isinstance(optimizer, LBFGS):
        raise ConfigError("LBFGS needs several gradients for one update, and a step gives one")
    if isinstance(optimizer, GroupOptimizer):
        raise ConfigError("this optimizer is a peer already")
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ConfigError(
            f"the model is still wrapped in DistributedDataParallel, whose ranks would hang when "
            f"one is lost or behind. Remove that and init_process_group: {wrapper} does their work"
        )


def evaluate(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return closure() if closure else None
