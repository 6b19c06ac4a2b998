import asyncio

import numpy as np
import pytest

import gradnet
from gradnet.train.mlp import mlp
from tests.train.support import WEIGHTED, assert_close, batch, linear, step_alone, trainer

LOSSES = pytest.mark.parametrize("loss", [{}, WEIGHTED], ids=["plain", "class weights"])


def joined(batches):
    return tuple(map(np.concatenate, zip(*batches, strict=True)))


def contribution(batches, **settings):
    own = trainer(**settings)
    for x, y in batches:
        own.add(x, y)
    return own.hand_over()


async def step_together(peers, trainers, shares):
    async def step(peer, own, batches):
        for x, y in batches:
            own.add(x, y)
        gradients, weight, scalars = own.hand_over()
        return own.apply(await peer.aggregate(gradients, weight=weight, scalars=scalars))

    return await asyncio.gather(*map(step, peers, trainers, shares))


@LOSSES
@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"accumulation_steps": 3}, [[1], [4, 3], [32, 32, 32, 4]]),
        ({"optimizer": "adamw", "grad_clip": 0.05}, [[1], [7], [100]]),
        ({"accumulation_steps": 2, "scaling": "average"}, [[4, 4], [5] * 4, [16] * 5]),
        ({"scaling": "sum"}, [[], [4, 4], [100]]),
    ],
    ids=["ragged", "clamped", "average", "sum"],
)
async def test_peers_follow_one_process_on_the_joined_batches(group, settings, sizes, loss):
    _, *peers = await group("abc")
    trainers = [trainer(name=peer.name, **settings, **loss) for peer in peers]
    alone = trainer(**{**settings, "accumulation_steps": 1}, **loss)
    for step in range(1, 21):
        shares = [[batch(n, [step, p, i]) for i, n in enumerate(s)] for p, s in enumerate(sizes)]
        everything = joined([each for share in shares for each in share])
        gradients = contribution([everything], **loss).gradients
        reports = await step_together(peers, trainers, shares)
        assert len({report._replace(duration=0) for report in reports}) == 1
        assert reports[0].step == step
        assert reports[0].loss == pytest.approx(step_alone(alone, everything).loss, rel=1e-5)
        assert reports[0].duration > 0
        if step == 1:
            norm = np.linalg.norm(np.concatenate(list(gradients.values()), axis=None))
            assert reports[0].grad_norm == pytest.approx(norm, rel=1e-5)
    assert_close(trainers[0].params, alone.params)
    for other in trainers[1:]:
        np.testing.assert_equal(other.state_dict(), trainers[0].state_dict())


@LOSSES
@pytest.mark.parametrize(
    ("scaling", "count", "factor"),
    [("average", 3, 0.75), ("average", 6, 1), ("sum", 3, 3), ("sum", 6, 4), ("dynamic", 3, 1)],
)
def test_scaling_sets_the_multiple_of_the_joined_gradient(scaling, count, factor, loss):
    batches = [batch(8, seed) for seed in range(count)]
    whole = contribution([joined(batches)], **loss)
    parts = contribution(batches, accumulation_steps=4, scaling=scaling, **loss)
    assert_close(parts.gradients, {name: factor * g for name, g in whole.gradients.items()})
    assert parts.weight == pytest.approx(whole.weight)


def test_a_batch_of_classes_that_weigh_nothing_changes_nothing():
    own = trainer(loss="weighted_cross_entropy", class_weights=[0, 1, 1], weight_decay=0.1)
    before = own.state_dict()
    assert np.isnan(step_alone(own, (batch(4)[0], [0, 0, 0, 0])).loss)
    np.testing.assert_equal(own.state_dict(), before)


def test_a_non_finite_micro_batch_is_left_out_with_a_warning(caplog):
    own, (x, y) = trainer(accumulation_steps=2), batch(4)
    assert (own.add(x, y), own.ready) == (True, False)
    assert (own.add(x * np.inf, y), own.ready) == (False, True)
    np.testing.assert_equal(own.hand_over(), contribution([(x, y)]))
    assert not own.ready
    assert "left out" in caplog.text


def test_peers_and_micro_batches_draw_noise_of_their_own():
    trainers = [trainer(lambda net, x: linear(net, net.choice(x)), name=name) for name in "aab"]
    losses = []
    for own in [*trainers, trainers[0]]:
        own.add(*batch(64))
        losses.append(own.hand_over().scalars["loss"])
    assert losses[0] == losses[1]
    assert len(set(losses)) == 3


@pytest.mark.parametrize("settings", [{}, {"momentum": 0}, {"optimizer": "adamw"}])
def test_a_loaded_state_carries_on_to_the_bit(settings):
    first, second = trainer(**settings), trainer(**settings)
    for seed in range(3):
        step_alone(first, batch(8, seed))
    state = first.state_dict()
    step_alone(first, batch(8))
    second.add(*batch(5))
    second.load_state_dict(state)
    step_alone(second, batch(8))
    np.testing.assert_equal(second.state_dict(), first.state_dict())
    assert second.updates == 4


def state_after(updates):
    own = trainer()
    own.updates = updates
    return own.state_dict()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: trainer(mlp([9])).state_dict(), r"'w0'\] has shape \(5, 9\), but .* \(5, 8\)"),
        (lambda: trainer(mlp([8, 3])).state_dict(), "adds 'b2'"),
        (lambda: trainer(optimizer="adamw").state_dict(), "lacks 'velocity'"),
        (lambda: state_after(updates=-1), "must be a count"),
        (list, "must be a dict"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(state, message):
    own = trainer()
    step_alone(own, batch(8))
    before = own.state_dict()
    with pytest.raises(gradnet.ConfigError, match=message):
        own.load_state_dict(state())
    np.testing.assert_equal(own.state_dict(), before)
