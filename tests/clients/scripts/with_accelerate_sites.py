"""Runs the scripts for accelerate with the settings that its launcher would give their ranks."""

import os
import pickle
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import DistributedType, gather_object
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from gradnet.errors import ConfigError
from tests.clients.scripts.common import Rows
from tests.clients.scripts.with_accelerate import classify
from tests.clients.scripts.with_accelerate_loops import Parts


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


def join_after_evaluating():
    """What each way of joining the ranks' values gives, or else its error."""
    parts, found = Parts(DataLoader(Rows(), 13), DataLoader(Rows(22), 4)), {}
    accelerator, (training, held_out) = parts.accelerator, parts.loaders
    rank = torch.tensor(float(accelerator.process_index))

    def summed(rows):
        metric = SumMetric()
        metric(torch.tensor(rows).float())
        return metric.compute().item()

    def evaluate(take):
        return [row for inputs in held_out for row in take(inputs["row"])]

    def own_rows_while_gathering(rows):
        accelerator.gather_for_metrics(rows)
        return rows.tolist()

    loops = {
        "plain": lambda rows: rows.tolist(),
        "gather_object": lambda rows: gather_object(rows.tolist()),
        "gathered": lambda rows: accelerator.gather_for_metrics(rows).tolist(),
        "own": own_rows_while_gathering,
    }
    ends = {
        "nothing": sum,
        "gather_object": lambda rows: sum(gather_object(rows)),
        "metric": summed,
        "reduce": lambda rows: accelerator.reduce(torch.tensor(sum(rows))).item(),
        "highest rank": lambda _: accelerator.reduce(rank, "max").item(),
        "sum of ranks": lambda _: accelerator.reduce(rank).item(),
    }
    for inputs in training:
        parts.train_on(inputs)
    found["training"] = summed([rank + 1]), gather_object([rank.item()])
    if accelerator.is_main_process:
        evaluate(loops["plain"])
    found["evaluated alone"] = ends["sum of ranks"](None)
    for loop, take in loops.items():
        for end, join in ends.items():
            try:
                found[loop, end] = join(evaluate(take))
            except ConfigError as error:
                found[loop, end] = str(error)
    return parts.end(found=found)


def ask_for_the_length(batch, in_turns):
    parts = Parts(DataLoader(Rows(), batch))
    accelerator, (loader,), length = parts.accelerator, parts.loaders, None
    if in_turns:
        with accelerator.main_process_first():
            length = len(loader)
    elif accelerator.process_index == 0:
        length = len(loader)
    accelerator.wait_for_everyone()
    for inputs in loader:
        parts.train_on(inputs)
    return parts.end(length=length)


def save_at_each_step(folder, alone, **keywords):
    parts = Parts(DataLoader(Rows(), 4), **keywords)
    accelerator = parts.accelerator
    for inputs in parts.loaders[0]:
        parts.train_on(inputs)
        if accelerator.is_main_process or not alone:
            accelerator.save_model(parts.model, folder / f"step_{accelerator.global_step}")
        accelerator.wait_for_everyone()
    return parts.end()


if __name__ == "__main__":
    result = launched(classify, "saved", 4, max_steps=5)
    Path(f"rank-{os.environ['RANK']}.pickle").write_bytes(pickle.dumps(result))
