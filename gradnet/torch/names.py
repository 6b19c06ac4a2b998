"""The names by which peers know a model's parts. How each machine runs the model doesn't count."""

import re

from torch import nn
from torch.nn.parallel import DistributedDataParallel

_WRAPPER = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module)(?=\.|$)")


def plain_name(name: str) -> str:
    """Without what `torch.compile` and activation checkpointing put into it."""
    return _WRAPPER.sub("", name).removeprefix(".")


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside DDP and `torch.compile`."""
    if isinstance(model, DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(inner) if (inner := getattr(model, "_orig_mod", None)) is not None else model
