"""Runs the scripts for accelerate with the settings that its launcher would give their ranks."""

import os
import pickle
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import DistributedType
from torch.distributed.tensor import DTensor

from tests.clients.scripts.with_accelerate import classify


def launched(script, *arguments, fsdp=None, sizes={}, victim=0, **keywords):  # noqa: B006
    """`fsdp` has the variables that differ from those of FSDP2 with a shard for each layer."""
    if int(os.environ.get("RANK", 0)) != victim:
        keywords.pop("dies_at", None)
    os.environ["ACCELERATE_USE_CPU"] = "true"
    if "GRADNET_COORDINATOR" not in os.environ:  # The process group must outlast `end_training`.
        os.environ["FORK_LAUNCHED"] = "1"
    if fsdp is not None:
        settings = {"VERSION": "2", "AUTO_WRAP_POLICY": "SIZE_BASED_WRAP", "MIN_NUM_PARAMS": "1"}
        os.environ.update({f"FSDP_{name}": value for name, value in (settings | fsdp).items()})
        os.environ["ACCELERATE_USE_FSDP"] = "true"
        PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU  # Else it takes DDP.
    for name, size in sizes.items():
        os.environ[f"PARALLELISM_CONFIG_{name}_SIZE"] = str(size)
        os.environ["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
    result = script(*arguments, **keywords)
    for name, value in result.get("weights", {}).items():
        result["weights"][name] = value.full_tensor() if isinstance(value, DTensor) else value
    return result


if __name__ == "__main__":
    result = launched(classify, "saved", 4, max_steps=5)
    Path(f"rank-{os.environ['RANK']}.pickle").write_bytes(pickle.dumps(result))
