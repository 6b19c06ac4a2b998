"""The few lines by which each system trains a model in a group."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor, distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Optimizer

from benchmarks.pytorch.team import PEERS
from benchmarks.slow_links.jobs import Entrant
from gradnet.torch import DiLoCo, DistributedOptimizer


class Learner(NamedTuple):
    model: nn.Module
    inner: Optimizer
    max_grad_norm: float | None


class Place(NamedTuple):
    rank: int
    address: str
    rendezvous: str


class Member(NamedTuple):
    forward: nn.Module
    step: Callable[[], object]
    """Clips the gradient, and makes the update."""
    shared: Callable[[], list[Tensor]]
    """Copies of the group's weights."""


def joined(entrant: Entrant, learner: Learner, place: Place) -> AbstractContextManager[Member]:
    if entrant.system == "alone":
        return contextlib.nullcontext(_plain(learner))
    join = {"ddp": _ddp, "torchft": _torchft}.get(entrant.system, _gradnet)
    return join(entrant, learner, place)


def _plain(learner: Learner) -> Member:
    model, inner, bound = learner

    def step() -> None:
        if bound:
            nn.utils.clip_grad_norm_(model.parameters(), bound)
        inner.step()

    return Member(model, step, lambda: [p.detach().clone() for p in model.parameters()])


@contextlib.contextmanager
def _ddp(entrant: Entrant, learner: Learner, place: Place) -> Iterator[Member]:
    distributed.init_process_group("gloo", place.rendezvous, rank=place.rank, world_size=PEERS)
    ddp = DistributedDataParallel(learner.model, gradient_as_bucket_view=True)
    if entrant.compression == "fp16":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif rank := entrant.compression.partition("powersgd:")[2]:
        state = powerSGD_hook.PowerSGDState(None, int(rank), start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    yield _plain(learner)._replace(forward=ddp)
    distributed.destroy_process_group()


@contextlib.contextmanager
def _gradnet(entrant: Entrant, learner: Learner, place: Place) -> Iterator[Member]:
    model, inner, bound = learner
    options: dict[str, Any] = {"name": str(place.rank), "max_grad_norm": bound}
    plain = _plain(learner)
    if entrant.system == "gradnet":
        with DistributedOptimizer(inner, model, place.rendezvous, **options) as averaging:
            yield plain._replace(step=averaging.step)
        return
    options |= {key: getattr(entrant, key) for key in ("local_steps", "fragments", "overlap")}
    if entrant.outer:
        options["outer_lr"], options["outer_momentum"] = entrant.outer
    with DiLoCo(inner, model, place.rendezvous, **options) as optimizer:
        yield Member(model, optimizer.step, optimizer.shared_weights()(plain.shared))


@contextlib.contextmanager
def _torchft(entrant: Entrant, learner: Learner, place: Place) -> Iterator[Member]:
    from torchft import Manager, ProcessGroupGloo, local_sgd

    assert entrant.outer
    model, inner, _ = learner
    store = distributed.TCPStore(place.address, 0, is_master=True, wait_for_workers=False)  # type: ignore[attr-defined]
    manager = Manager(
        *(ProcessGroupGloo(), lambda _: None, dict),
        min_replica_size=PEERS,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=place.address,
        store_port=store.port,
        lighthouse_addr=place.rendezvous,
        replica_id=str(place.rank),
        hostname=place.address,
        init_sync=False,  # All have the same first weights.
    )
    parts = [nn.ParameterList() for _ in range(entrant.fragments)]
    for parameter in sorted(model.parameters(), key=Tensor.numel, reverse=True):
        min(parts, key=lambda part: sum(map(Tensor.numel, part))).append(parameter)
    outer = [SGD(part.parameters(), *entrant.outer, nesterov=True) for part in parts]
    with local_sgd.DiLoCo(
        *(manager, parts, inner, outer, entrant.local_steps),
        use_bucketization=True,  # Else each tensor costs its own round trips.
        fragment_sync_delay=entrant.overlap,
        fragment_update_alpha=entrant.mixing,
    ) as diloco:

        def shared() -> list[Tensor]:
            kept = {
                parameter: fragment.original_parameters[name]
                for part, fragment in zip(parts, diloco._fragments, strict=True)
                for name, parameter in part.named_parameters()
            }
            return [kept[parameter].clone() for parameter in model.parameters()]

        yield _plain(learner)._replace(shared=shared)
    assert not manager.errored(), "an exchange failed"
    manager.shutdown(wait=False)


def main() -> None:
    """torchft's lighthouse, on the address that is given, until stdin ends."""
    from torchft._torchft import LighthouseServer

    server = LighthouseServer(f"{sys.argv[1]}:0", min_replicas=PEERS, quorum_tick_ms=5)
    print(f"http://{sys.argv[1]}:{server.address().rpartition(':')[2]}", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
