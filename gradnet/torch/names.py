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
    # Not by attribute: a module such as PEFT's forwards those to a part of itself.
    return unwrapped(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model
