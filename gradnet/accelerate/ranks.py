"""The processes that accelerate has started for one site. All of them must make these calls."""

from typing import Any

from accelerate.utils import send_to_device
from torch import distributed

from gradnet.errors import ConfigError


def count() -> int:
    exist = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if exist else 1


def gathered(own: Any) -> list[Any]:
    """Each rank's value, of any size and kind. It also works before joining and after leaving."""
    if count() == 1:
        return [own]
    values: list[Any] = [None] * count()
    distributed.all_gather_object(values, send_to_device(own, "cpu"))
    values[distributed.get_rank()] = own
    return values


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
