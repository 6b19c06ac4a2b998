"""PyTorch's part of a site: the process group of its ranks, and the sharding of its model."""

from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.sites.jobs import Place


def form_site(place: Place) -> None:
    store = f"{place.store}-{place.site}"
    distributed.init_process_group("gloo", store, rank=place.rank, world_size=place.ranks)


def shard(model: nn.Module) -> None:
    """Apply FSDP2 to each of the sleeping layers, and then to the whole model."""
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    for module in (*model.get_submodule("layers").children(), model):
        fully_shard(module, mesh=mesh)
