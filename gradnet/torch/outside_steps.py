"""Refuses training that goes past the wrapper, since only this peer would have it."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache, partial

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from gradnet.errors import ConfigError
from gradnet.torch.backward import current_pass
from gradnet.torch.optimizer_list import members_of, parameters_of

_guards: weakref.WeakSet["StepGuard"] = weakref.WeakSet()
_lock = threading.Lock()
_thread = threading.local()


class StepGuard:
    """Sees the step of every optimizer in the process.

    One that has a parameter of the model raises at once. Any other is a mistake only if it trains
    with the model, as a GAN's discriminator does. So its first parameter gets a hook, which shows
    whether one backward pass reaches both.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        shared: Callable[[], Container[Tensor]],
        local: Iterable[Optimizer],
    ) -> None:
        self._optimizer = optimizer
        self._shared = shared
        self._local = list(local)
        self._hooks: weakref.WeakKeyDictionary[Optimizer, RemovableHandle] = (
            weakref.WeakKeyDictionary()
        )
        self._reached: dict[str, int] = {}  # The last backward pass to reach each other optimizer.
        self._unshared: str | None = None
        _hook_all_optimizers()
        with _lock:
            _guards.add(self)

    def unhook(self) -> None:
        with _lock:
            _guards.discard(self)
        for hook in list(self._hooks.values()):
            hook.remove()

    def model_was_reached(self) -> None:
        """A backward pass that reached the model's parameters is ending."""
        for kind, number in list(self._reached.items()):
            if number == current_pass():
                self._unshared = kind

    def check(self) -> None:
        """Raise if the last backward pass has also reached another optimizer's parameters."""
        kind, self._unshared = self._unshared, None
        if kind:
            raise ConfigError(
                f"another optimizer ({kind}) trains parameters along with this model, and no peer "
                "shares them. Wrap all together: DistributedOptimizer([a, b], [model_a, model_b]), "
                "and call step(), or step(only=a) to take turns. If each peer is meant to keep "
                "those parameters to itself, pass local_optimizers=[b]"
            )

    def _stepping(self, optimizer: Optimizer) -> None:
        kind, shared, parameters = (
            type(optimizer).__name__,
            self._shared(),
            parameters_of(optimizer),
        )
        if optimizer in members_of(self._optimizer):
            raise ConfigError(
                f"step() was called on the {kind} itself, which would train this peer alone. Call "
                "it on the wrapper: optimizer.step(), or optimizer.step(only=a) for one of several"
            )
        if any(parameter in shared for parameter in parameters):
            raise ConfigError(
                f"this {kind} trains parameters of a wrapped model, and no peer would share the "
                "change. Wrap all its optimizers together: DistributedOptimizer([a, b], model)"
            )
        first = next((parameter for parameter in parameters if parameter.requires_grad), None)
        if first is not None and optimizer not in self._hooks and optimizer not in self._local:
            hook = partial(_note_pass, self._reached, kind)
            self._hooks[optimizer] = first.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def stepping_for_the_group() -> Iterator[None]:
    """Let optimizers step on this thread: the wrapped ones, and any that those are made of."""
    _thread.allowed = True
    try:
        yield
    finally:
        _thread.allowed = False


def _note_pass(reached: dict[str, int], kind: str, _: Tensor) -> None:
    reached[kind] = current_pass()


@cache  # The hook is never removed, as another thread may be going through PyTorch's list.
def _hook_all_optimizers() -> None:
    def before_step(optimizer: Optimizer, *_: object) -> None:
        if _guards and not getattr(_thread, "allowed", False):
            _tell_guards(optimizer)

    register_optimizer_step_pre_hook(before_step)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _tell_guards(optimizer: Optimizer) -> None:
    with _lock:
        guards = list(_guards)
    for guard in guards:
        guard._stepping(optimizer)
