"""An optimizer that stands for another: whatever works on the wrapped one works through it."""

from typing import Any

from torch.optim import Optimizer

_SET_BY_PYTORCH = {"grad_scale", "found_inf", "step", "_opt_called"}
"""`GradScaler` and schedulers set these on the optimizer whose `step` the loop calls."""


class TransparentOptimizer(Optimizer):
    """Frameworks wrap optimizers in proxies, so nothing assigns to `self` after `__init__`."""

    _inner: Optimizer

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    def __getattr__(self, name: str) -> Any:
        """`param_groups`, `state`, `defaults` and the hooks are the wrapped optimizer's."""
        if name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_inners(name):
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_inners(name):
            delattr(self._inner, name)
        else:
            super().__delattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(f"a {type(self).__name__} is a live peer; save its state_dict() instead")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._inner!r})"

    def _is_inners(self, name: str) -> bool:
        own = vars(self)
        if (
            "_inner" not in own
            or name in own
            or name in _SET_BY_PYTORCH
            or hasattr(type(self), name)
        ):
            return False
        return not name.startswith("_") or hasattr(self._inner, name)
