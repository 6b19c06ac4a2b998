"""One machine's GPUs as one peer: DDP or FSDP2 inside the site, and gradnet between sites.

    torchrun --standalone --nproc-per-node 2 examples/pytorch/site_training.py [--fsdp]

Start it on each machine, with GRADNET_COORDINATOR set and as many ranks as the machine has GPUs.
Without torchrun it is an ordinary peer of the same run. Without a GPU it trains on the CPU.
"""

import argparse
import gc
import os
from datetime import timedelta

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from gradnet.torch import DistributedOptimizer, LeaseSampler


def made_up_data():
    """The same on every machine."""
    random = torch.Generator().manual_seed(0)
    inputs = torch.randn(4096, 16, generator=random)
    return TensorDataset(inputs, (inputs @ torch.randn(16, 4, generator=random)).argmax(1))


def train(steps, fsdp, device):
    model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 4)).to(device)
    if distributed.is_initialized() and fsdp:
        for module in model[0], model:
            fully_shard(module)
    elif distributed.is_initialized():
        model = DistributedDataParallel(model)
    adamw = torch.optim.AdamW(model.parameters(), lr=3e-3)

    # Every rank runs all of this. The sampler gives each rank rows of its own.
    with DistributedOptimizer(adamw, model, max_grad_norm=1.0) as optimizer:
        data = made_up_data()
        loader = DataLoader(data, batch_sampler=LeaseSampler(optimizer, data, 32))
        while optimizer.global_step < steps:
            for inputs, labels in loader:
                loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
                loss.backward()
                optimizer.step(scalars={"loss": loss})
                optimizer.zero_grad()
                if optimizer.global_step >= steps:
                    break
            if optimizer.is_leader:
                print(f"step {optimizer.global_step}: loss {optimizer.scalars['loss']:.3f}")


def main(steps, fsdp):
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if distributed.is_torchelastic_launched():
        # If a rank hangs, the others raise after this timeout, and torchrun restarts the site.
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=timedelta(minutes=2))
    train(steps, fsdp, device)
    if distributed.is_initialized():
        gc.collect()  # A DDP model that outlives its process group can abort the program's exit.
        distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--fsdp", action="store_true", help="shard the model over the ranks")
    main(**vars(parser.parse_args()))
