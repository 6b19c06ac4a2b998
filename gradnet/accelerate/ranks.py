"""The processes that accelerate has started for one site. All of them must make these calls."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import distributed

from gradnet.errors import ConfigError
from gradnet.torch.site.ranks import has_process_group

_ROUNDING = 1e-5


def count() -> int:
    return distributed.get_world_size() if has_process_group() else 1


def gathered(own: Any) -> list[Any]:
    """Each rank's value, of any size and kind. It also works before joining and after leaving."""
    if count() == 1:
        return [own]
    values: list[Any] = [None] * count()
    distributed.all_gather_object(values, send_to_device(own, "cpu"))
    values[distributed.get_rank()] = own
    return values


def are_alike(one: Any, other: Any) -> bool:
    """Whether two ranks' values are equal, but for rounding."""
    if type(one) is not type(other):
        return False
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(are_alike(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(are_alike, one, other))
    if isinstance(one, torch.Tensor | np.ndarray | np.generic):
        if one.shape != other.shape or one.dtype != other.dtype:
            return False
        if not isinstance(one, torch.Tensor):
            return are_alike(one.tolist(), other.tolist())
        tolerance = _ROUNDING if one.is_floating_point() else 0
        return one.cpu().allclose(other.cpu(), tolerance, tolerance, equal_nan=True)
    if isinstance(one, float):
        return math.isclose(one, other, rel_tol=_ROUNDING) or str(one) == str(other)  # For NaN.
    return repr(one) == repr(other)  # `==` fails for an object that holds tensors.


def check_parallelism(accelerator: Any) -> None:
    """Every rank must have batches of its own, and a model that the wrappers understand."""
    kind, config = accelerator.distributed_type.value, accelerator.parallelism_config
    if kind == "FSDP" and not accelerator.is_fsdp2:
        raise ConfigError("a site can't use the first FSDP. Set fsdp_version to 2")
    if kind not in ("NO", "FSDP") and not kind.startswith("MULTI_"):
        raise ConfigError(f"a site can't use {kind}. Use DDP, or FSDP with fsdp_version 2")
    for name in ("tp_size", "cp_size", "sp_size"):
        if (getattr(config, name, None) or 1) > 1:
            raise ConfigError(
                f"in a site every rank has batches of its own, so {name} must be 1. To spread the "
                "model over the ranks, use FSDP with fsdp_version 2"
            )
