"""One rank of the timed step, under any of the systems."""

import json
import sys

from torch import distributed

from benchmarks.pytorch.tasks import SleepingTask, Task
from benchmarks.pytorch.team import SleepingLayers
from benchmarks.pytorch.worker import Worker, replicated, serve
from benchmarks.sites.inside import form_site, shard
from benchmarks.sites.jobs import SITES, Place
from benchmarks.sites.replica_groups import TorchftOptimizer
from gradnet.torch import DistributedOptimizer


def _worker(system: str, task: Task, place: Place, bucket_mib: float | None) -> Worker:
    model = task.model
    if system in ("ddp", "ddp-sites"):
        model = replicated(model, bucket_mib)
    elif system in ("fsdp-sites", "torchft"):
        shard(model)
        task.optimizer.param_groups[0]["params"] = list(model.parameters())  # They are new.
    if system == "ddp":
        return Worker(task, model, task.optimizer)
    if system == "torchft":
        return Worker(task, model, TorchftOptimizer(task.optimizer, model, place))
    name = str(place.global_rank if system == "peers" else place.site)
    optimizer = DistributedOptimizer(task.optimizer, model, place.rendezvous, name=name)
    return Worker(task, model, optimizer)


def main() -> None:
    system, layers, fields, first_bucket_mib = json.loads(sys.argv[1])
    place = Place(*fields)
    if system == "ddp":
        size = SITES * place.ranks
        distributed.init_process_group("gloo", place.store, rank=place.global_rank, world_size=size)
    elif system != "peers":
        form_site(place)

    def new_worker(bucket_mib: float | None) -> Worker:
        task = SleepingTask(SleepingLayers(*layers), place.global_rank)
        return _worker(system, task, place, bucket_mib or first_bucket_mib)

    serve(new_worker)
