"""Sites on GPUs: on NCCL with a rank for each GPU, and on Gloo with two ranks on one."""

import pytest
import torch

from tests.sites import training
from tests.sites.training import assert_all_like, close, one_process, sgd, train, wide

GPU = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["cpu:gloo,cuda:nccl", "gloo"])
def join(request, ranks):
    size = torch.cuda.device_count() if "nccl" in request.param else 2

    def start(hub, name, kind, **options):
        site = ranks(size, backend=request.param)
        site(training.wrap, hub.url, name, kind, wide, sgd, device=GPU, **options)
        return site

    return start


@pytest.mark.parametrize(("donor", "joiner"), [("ddp", "fsdp"), ("fsdp", "ddp")])
def test_sites_train_and_join_as_one_process_would(coordinator, join, donor, joiner):
    hub = coordinator(drift_steps=2, heartbeat_timeout=60)
    first = join(hub, "a", donor)
    first(train, 6)
    late = join(hub, "late", joiner, seed=1)
    steps, trained = training.train_until_in(hub, "late", [first, late])
    expected = one_process(hub, {"a": first.size, "late": late.size}, steps, wide, sgd)
    assert_all_like(expected, trained, tolerance=1e-3)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_streaming_diloco_ends_as_in_one_process_on_the_cpu(coordinator, join, site, kind):
    options = {"local_steps": 4, "fragments": 2, "overlap": 1}
    on_gpus = join(coordinator(), "a", kind, **options)
    single = site(coordinator(), "a", "plain 1", model=wide, inner=sgd, **options)
    on_gpus(train, 12)
    single(train, 12, ranks=on_gpus.size)
    assert_all_like(single(close)[0], on_gpus(close), tolerance=1e-3)
