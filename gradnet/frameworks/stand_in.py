"""The optimizer that a framework steps in place of the script's own."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from gradnet.frameworks.loop import GroupLoop
from gradnet.torch.base import evaluate
from gradnet.torch.checkpoint import called_by_distributed_checkpoint
from gradnet.torch.outside_steps import stepping_for_the_group
from gradnet.torch.transparent import TransparentOptimizer


class StandIn(TransparentOptimizer):
    """A `GradScaler` unscales its gradients, as peers' scales differ.

    After an overflow on this peer, the scaler leaves out `step`. The others may have made one, so
    the integration then calls `GroupLoop.step` itself.
    """

    _step_supports_amp_scaling = False

    def __init__(self, optimizer: Optimizer, loop: GroupLoop) -> None:
        self._loop = loop
        self._inner = optimizer

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if called_by_distributed_checkpoint():
            with stepping_for_the_group():
                return self._inner.step()
        loss = evaluate(closure)
        self._loop.step(self._inner)
        return loss

    def state_dict(self) -> dict[str, Any]:
        return self._loop.checkpoint_of(self._inner)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loop.load_checkpoint(self._inner, state_dict)


def own_optimizer(optimizer: Optimizer) -> Optimizer:
    """The script's own, from inside a stand-in and accelerate's wrapper around that."""
    if any(kind.__name__ == "AcceleratedOptimizer" for kind in type(optimizer).__mro__):
        optimizer = vars(optimizer)["optimizer"]
    return optimizer._inner if isinstance(optimizer, StandIn) else optimizer
