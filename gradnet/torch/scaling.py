"""The wrappers' part in `GradScaler`'s work. Gradients travel unscaled, so scales may differ."""

import contextlib
import math
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradnet.errors import ConfigError

_FLOAT16_ROOM = 15  # Values up to 2**15 fit.


class Scaling(NamedTuple):
    """What a `GradScaler` has set on the wrapper for this call of `step`."""

    in_use: bool
    scale: Tensor | None
    """By which the gradients are still scaled."""
    overflow: bool

    @classmethod
    def of(cls, wrapper: object) -> "Scaling":
        scale, found_inf = vars(wrapper).get("grad_scale"), vars(wrapper).get("found_inf")
        return cls(found_inf is not None, scale, bool(found_inf))

    def unscaled(self, gradients: dict[str, Tensor], members: list[Optimizer]) -> dict[str, Tensor]:
        """In place, except that float16 gradients become float32: small values would vanish."""
        if self.scale is None:
            return gradients
        has_float16 = any(gradient.dtype == torch.float16 for gradient in gradients.values())
        if has_float16 and not all(getattr(m, "_step_supports_amp_scaling", 0) for m in members):
            raise ConfigError(
                "Attempting to unscale FP16 gradients, whose small values would vanish. Keep the "
                "parameters in float32 and use autocast, or give the optimizer fused=True"
            )
        inverse = 1 / float(self.scale)  # Not on the device, which may lack float64.
        return {
            name: (g.float() if g.dtype == torch.float16 else g).mul_(inverse)
            for name, g in gradients.items()
        }


def calling_scale() -> float:
    """The scale of the `GradScaler` that is calling `step`, or 1 if none is.

    A scaler that has unscaled the gradients doesn't tell its scale.
    """
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((each.get_scale() for each in callers if isinstance(each, torch.GradScaler)), 1.0)


def scale_for_float16(norm: float) -> float:
    """The largest loss scale at which no value of a gradient with this norm overflows."""
    return 2.0 ** min(_FLOAT16_ROOM - math.frexp(norm)[1], 64)


def set_gradients(
    parameters: Mapping[str, Tensor], gradients: Mapping[str, Tensor], norm: float
) -> float | None:
    """Put `gradients` in `.grad`. If they are wider than their parameters, they go in scaled.

    Returns that scale, for `scaled_by`.
    """
    widened = any(gradients[name].dtype != parameters[name].dtype for name in gradients)
    scale = scale_for_float16(norm) if widened else None
    for name, parameter in parameters.items():
        gradient = gradients.get(name)
        if scale and gradient is not None:
            gradient = gradient.mul_(scale).to(parameter.dtype)
        parameter.grad = gradient
    return scale


@contextlib.contextmanager
def scaled_by(scale: float | None, members: list[Optimizer]) -> Iterator[None]:
    """Have fused optimizers undo `scale` inside their kernels, as `GradScaler` has them do."""
    told = members if scale else []
    for member in told:
        vars(member).update(grad_scale=torch.tensor(scale), found_inf=torch.tensor(0.0))
    try:
        yield
    finally:
        for member in told:
            del vars(member)["grad_scale"], vars(member)["found_inf"]
