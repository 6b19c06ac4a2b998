"""torchft between two sites: each rank averages its FSDP2 shards with its twin at the other."""

import os
import sys
from typing import Any

from torch import Tensor, distributed, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from benchmarks.sites.jobs import SITES, Place

_STORE_PORT = 29500


class TorchftOptimizer:
    """Starts each layer's exchange during the backward pass, and waits only in `step()`.

    FSDP2's own hook for this expects a CUDA stream. On a CPU it would have to wait at every layer.
    """

    def __init__(self, optimizer: Optimizer, model: nn.Module, place: Place) -> None:
        os.environ["TORCHFT_USE_OTEL"] = "false"
        from torchft import Manager, ProcessGroupGloo

        self._optimizer = optimizer
        self._exchanges: list[Any] = []
        self._store = distributed.TCPStore(  # type: ignore[attr-defined]
            place.address, _STORE_PORT, is_master=place.rank == 0, wait_for_workers=False
        )
        self._manager = Manager(
            *(ProcessGroupGloo(), lambda _: None, dict),
            min_replica_size=SITES,
            rank=place.rank,
            world_size=place.ranks,
            store_addr=place.address,
            store_port=_STORE_PORT,
            lighthouse_addr=place.rendezvous,
            replica_id=str(place.site),
            hostname=place.address,
            init_sync=False,  # All have the same first weights.
        )
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(self._exchange)  # type: ignore[no-untyped-call]
        self.zero_grad()

    def step(self) -> None:
        while self._exchanges:
            self._exchanges.pop(0).wait()
        committed = self._manager.should_commit()
        assert committed, "an exchange failed"
        self._optimizer.step()

    def zero_grad(self) -> None:
        self._manager.start_quorum()  # It is found during the forward pass.
        self._optimizer.zero_grad()

    def _exchange(self, parameter: Tensor) -> None:
        assert isinstance(parameter.grad, DTensor)
        self._exchanges.append(self._manager.allreduce(parameter.grad.to_local()))


def main() -> None:
    """torchft's lighthouse, on the address that is given, until stdin ends."""
    os.environ["TORCHFT_USE_OTEL"] = "false"
    from torchft._torchft import LighthouseServer

    server = LighthouseServer(f"{sys.argv[1]}:0", min_replicas=SITES, quorum_tick_ms=5)
    print(f"http://{sys.argv[1]}:{server.address().rpartition(':')[2]}", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
