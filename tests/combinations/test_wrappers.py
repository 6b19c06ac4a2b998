"""The PyTorch wrappers under each aggregation, and beside peers of another kind."""

from functools import partial

import numpy as np
import pytest
import torch

import gradnet
from gradnet.torch import DiLoCo, DistributedOptimizer, LeaseSampler
from tests.pytorch.support import Learner, background, batch, each, loss_of, normed, sgd
from tests.support.waiting import WAIT_SECONDS

DATA = batch("all", size=100)
EPOCHS = 4
WRAPPERS = {
    "optimizer": DistributedOptimizer,
    "diloco": partial(DiLoCo, local_steps=2, outer_momentum=0.5),
    "longer diloco": partial(DiLoCo, local_steps=3),
}
SETTINGS = {
    "mean": {"compression": "topk:0.5", "gradient_clipping": 1},
    "sum": {"compression": "bf16", "gradient_clipping": 1},
    "weighted_mean": {"peer_weights": "a=3,b=2,c=1", "compression": "fp16"},
    "median": {"compression": "int8", "max_peer_norm": 1},
    "trimmed_mean": {"trim_fraction": 0.4},
    "fedavg": {"compression": "int8", "max_peer_norm": 1},
}


@pytest.fixture
def learner(stopped_later):
    return lambda hub, name, kind, **options: stopped_later(
        Learner(hub, name, wrap=WRAPPERS[kind], inner=sgd, **options)
    )


def through_epochs(learner):
    """Returns the rows that it was lent."""
    rows, sampler = [], LeaseSampler(learner.optimizer, DATA, 4)
    while learner.optimizer.epoch < EPOCHS:
        for lent in sampler:
            learner.step(DATA[lent])
            rows += lent
    return rows


@pytest.mark.parametrize("aggregation", SETTINGS)
@pytest.mark.parametrize("kind", ["optimizer", "diloco"])
def test_leases_and_a_target_train_one_model(coordinator, learner, kind, aggregation):
    settings = {"start_peers": 3, "heartbeat_timeout": 60, "target_weight": 24, "drift_steps": 1}
    hub = coordinator(aggregation=aggregation, **settings, **SETTINGS[aggregation])
    # Three times the outer step would diverge in some orders of batches.
    options = {"outer_lr": 0.7 / 3} if (kind, aggregation) == ("diloco", "sum") else {}
    peers = [learner(hub, name, kind, model=normed, **options) for name in "abc"]
    before = loss_of(Learner(model=normed).model, DATA)
    rows = each(peers, through_epochs)
    assert np.bincount(np.concatenate(rows).astype(int)).tolist() == [EPOCHS] * len(DATA)
    assert hub.stats()["failed_steps"] == 0
    first, *others = (peer.model.state_dict() for peer in peers)
    torch.testing.assert_close([first, first], others, rtol=0, atol=0)
    assert loss_of(peers[0].model, DATA) < 0.75 * before


@pytest.mark.parametrize("founder", [True, False], ids=["founder", "joiner"])
@pytest.mark.parametrize(
    ("kind", "other", "cause"),
    [
        ("optimizer", "diloco", "the wrapper is DiLoCo"),
        ("diloco", "optimizer", "the wrapper is DistributedOptimizer"),
        ("diloco", "longer diloco", "local_steps is 3"),
    ],
)
def test_another_wrapper_is_told_and_changes_nothing(
    coordinator, learner, kind, other, cause, founder
):
    hub = coordinator(start_peers=1 + founder, heartbeat_timeout=60)
    member = learner(hub, "a", kind)
    if not founder:
        member.train(2)
    with pytest.raises(gradnet.ConfigError, match=cause):
        learner(hub, "b", other)
    stranger = learner(hub, "b", other, job=member.optimizer._session.membership.job.name)
    refusal = background(stranger.train, 10**6)
    while not refusal.done():
        member.train(member.global_step + 2)
    with pytest.raises(gradnet.StateError, match=cause):
        refusal.result()
    alone = learner(coordinator(), "a", kind).train(member.global_step)
    torch.testing.assert_close(member.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["optimizer", "diloco"])
def test_a_numpy_peer_may_watch_but_not_contribute(coordinator, learner, kind):
    hub = coordinator(heartbeat_timeout=60, compression="int8")
    member = learner(hub, "b", kind).train(2)
    with gradnet.connect(hub.url, name="a", from_step="latest") as peer:
        watching = background(partial(peer.aggregate, None, weight=0))
        member.train(member.global_step + (2 if kind == "diloco" else 1))
        assert watching.result(WAIT_SECONDS).contributors == ["b"]
        with pytest.raises(gradnet.LayoutError):
            peer.aggregate(np.ones(3, np.float32))
