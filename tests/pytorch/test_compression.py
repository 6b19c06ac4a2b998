import pytest
import torch

from gradnet.torch.staging import all_finite
from tests.pytorch.support import Learner, assert_same, batch, each, loss_of, normed, sgd, train
from tests.pytorch.test_diloco import OPTIONS, H, Reference, assert_agreed
from tests.pytorch.test_gradients import scaled_step

CODECS = ["bf16", "fp16", "int8", "int4", "topk:0.25"]


def distance(first, second):
    vectors = [torch.nn.utils.parameters_to_vector(x.model.parameters()) for x in (first, second)]
    return torch.dist(*vectors).item()


@pytest.mark.parametrize(
    ("name", "within"), [("bf16", 0.01), ("int8", 0.02), ("int4", 0.2), ("topk:0.5", 0.5)]
)
def test_diloco_composes_with_a_codec(team, name, within):
    hub, *peers = team("abc", {"compression": name, "drift_steps": 1}, **OPTIONS)
    train(peers, 5 * H)
    assert_agreed(*peers)
    exact = Reference("abc").rounds(5)
    assert 1e-5 < distance(peers[0], exact) < within * distance(Learner(), exact)
    assert (hub.stats()["committed_steps"], hub.stats()["repairs"]) == (5, 0)


@pytest.mark.parametrize("name", CODECS)
def test_replicas_stay_equal_and_learn_when_one_peer_overflows_in_mixed_precision(team, name):
    hub, a, b = team("ab", {"compression": name, "drift_steps": 1}, inner=sgd)

    def work(learner):
        scaler = torch.amp.GradScaler("cpu", {"a": 2.0**4, "b": 2.0**10}[learner.name])
        for step in range(20):
            if learner is a and step == 3:  # By now it has a residual.
                scaler = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-14)
            scaled_step(learner, scaler, batch(step, learner.name))

    each([a, b], work)
    # A residual that wasn't finite would keep its peer out of every later step.
    weights = [hub.get(f"/steps/{step}")["weight"] for step in range(1, 21)]
    assert weights == [2] * 3 + [1] * 2 + [2] * 15
    assert (hub.stats()["failed_steps"], hub.stats()["repairs"]) == (0, 0)
    assert_same(a, b)
    inputs = batch("held out", size=64)
    assert loss_of(a.model, inputs) < loss_of(Learner().model, inputs) / 2


def test_batch_norm_statistics_travel_exactly(team):
    teams = [
        team("ab", {"compression": name}, model=normed, own_data=True)[1:]
        for name in ("none", "topk:0.01")
    ]
    for peers in teams:
        train(peers, 1)
        assert_same(*peers)
    exact, lossy = (dict(peers[0].model.named_buffers()) for peers in teams)
    torch.testing.assert_close(lossy, exact, rtol=0, atol=0)
    assert distance(teams[0][0], teams[1][0]) > 0


def test_a_gradient_whose_sum_overflows_still_counts_as_finite():
    huge = torch.full((9,), 3e38)
    assert all_finite([torch.ones(2), huge, huge.to_sparse()])
    assert not all_finite([huge, torch.tensor([torch.inf, -torch.inf])])
