"""`python -m tests.pytorch.ddp FOLDER` trains with DistributedDataParallel on Gloo."""

import multiprocessing
import os
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from tests.pytorch.support import Learner, batch, sgd

STEPS = 100
SIZES = {"equal": (8, 8, 8, 8), "unequal": (1, 3, 8, 20)}


def shares(case, step):
    """Each rank's batch."""
    return batch(step, size=32).split(SIZES[case])


def _rank(rank, folder, done):
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=4)
    for case in SIZES:
        learner = Learner(inner=sgd)
        learner.model = DistributedDataParallel(learner.model)
        for step in range(STEPS):
            learner.step(shares(case, step)[rank])
        if rank == 0:
            torch.save(learner.model.module.state_dict(), folder / case)
    done.wait()
    os._exit(0)  # No orderly end: Gloo can hang in one while another rank is already gone.


if __name__ == "__main__":
    Learner()  # What an optimizer imports is then imported once, not on each rank.
    fork = multiprocessing.get_context("fork")
    shared = Path(sys.argv[1]), fork.Barrier(4)
    ranks = [fork.Process(target=_rank, args=(rank, *shared)) for rank in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
