"""The wrapper takes any optimizer, and is one."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn, optim

import gradnet
from gradnet.errors import StateError
from gradnet.torch import DistributedOptimizer
from tests.pytorch.support import (
    Learner,
    assert_same,
    background,
    batch,
    each,
    loss_of,
    mlp,
    normed,
    sgd,
    train,
    train_until_in,
)
from tests.support.waiting import until


def two_groups(parameters):
    first, *rest = parameters
    return optim.AdamW([{"params": rest, "weight_decay": 0.0}, {"params": [first], "lr": 0.1}])


OPTIMIZERS = {
    "nesterov": partial(sgd, nesterov=True, weight_decay=0.01),
    "amsgrad": partial(optim.Adam, amsgrad=True),
    "fused": partial(optim.AdamW, fused=True),
    "foreach": partial(optim.RMSprop, foreach=True, centered=True),
    "tensor_lr": lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.01)),
    "adagrad": optim.Adagrad,
    "nadam": optim.NAdam,
    "asgd": optim.ASGD,
    "adafactor": optim.Adafactor,
    "two_groups": two_groups,
}


@pytest.mark.parametrize("inner", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_peer_alone_and_then_with_a_joiner_equals_plain_pytorch(team, learner, inner):
    hub, a = team("a", inner=inner)
    assert_same(a.train(5), Learner(inner=inner).train(5))
    b = learner(hub, "b", inner=inner, seed=1)
    steps = train_until_in(b, a)
    assert_same(a, b, Learner(inner=inner).train(steps))


def test_a_joiner_keeps_its_groups_and_the_tensor_of_its_learning_rate(team, learner):
    hub, a = team("a", job="one", inner=OPTIMIZERS["tensor_lr"])
    a.train(2)
    rate = torch.tensor(0.5)
    b = learner(hub, "b", job="one", inner=partial(optim.Adam, lr=rate))
    (group,) = b.optimizer.param_groups
    train_until_in(b, a)
    assert b.optimizer.param_groups[0] is group
    assert group["lr"] is rate
    assert rate == torch.tensor(0.01)


def test_founders_with_other_weights_start_from_the_first_ones(coordinator, learner):
    hub = coordinator(start_peers=2)
    a, b = learner(hub, "a"), learner(hub, "b", seed=1)
    train([a, b], 3)
    assert_same(a, b, Learner().train(3))


def test_all_peers_use_one_peers_settings_and_the_others_are_warned(coordinator, learner, caplog):
    hub = coordinator(start_peers=2)
    a = learner(hub, "a", job="one", inner=sgd)
    b = learner(hub, "b", job="one", inner=partial(sgd, lr=1, nesterov=True))
    train([a, b], 3)
    assert_same(a, b, Learner(inner=sgd).train(3))
    assert b.optimizer.param_groups[0]["lr"] == 1
    assert caplog.text.count("another peer's learning rate") == 1


def test_a_group_that_is_added_later_is_trained(team):
    def last_layer(parameters):
        return sgd(list(parameters)[2:])

    def work(learner):
        learner.train(2).model.zero_grad()
        learner.optimizer.add_param_group({"params": learner.model[0].parameters(), "lr": 0.2})
        return learner.train(5)

    _, a, b = team("ab", inner=last_layer)
    assert_same(*each([a, b], work), work(Learner(inner=last_layer)))


def test_a_parameter_outside_the_model_is_trained_too(team):
    def with_offset(parameters):
        return sgd([*parameters, nn.Parameter(torch.zeros(()))], lr=1.0)

    def work(learner):
        offset = learner.optimizer.param_groups[0]["params"][-1]
        (offset * {"a": 1, "b": 3}[learner.name]).backward()
        learner.optimizer.step()
        return offset.item()

    assert each(team("ab", inner=with_offset)[1:], work) == [-2, -2]


def test_step_hooks_run_once_for_each_update_also_a_missed_one(team):
    _, a, b = team("ab")
    train([a, b], 1)
    calls = []
    b.optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    handle = b.optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    with b.optimizer.away():
        a.train(3)
    handle.remove()
    train([a, b], 4)
    assert calls == ["before", "after", "before", "after", "before"]


def test_a_closure_is_called_once_with_gradients_on_and_its_loss_returned(team):
    hub, a = team("a")
    losses = []

    def closure():
        a.optimizer.zero_grad()
        losses.append(loss_of(a.model, batch(0, "")))
        losses[0].backward()
        return losses[0]

    with torch.no_grad():
        assert [a.optimizer.step(closure, scalars={"rate": torch.tensor(0.5)})] == losses
    assert_same(a, Learner().train(1))
    assert hub.get("/steps/1")["scalars"] == {"rate": 0.5}


def test_add_weight_counts_the_batches_unless_step_is_given_a_weight(team):
    hub, a = team("a")
    for weight in (3, torch.tensor(4)):
        a.backward()
        a.optimizer.add_weight(weight)
    a.optimizer.step()
    a.optimizer.add_weight(3)
    a.step()  # Its own weight, 8, replaces that.
    assert [record["weight"] for record in hub.get("/steps")] == [7, 8]


def test_a_compiled_model_trains_beside_a_plain_one(coordinator, learner):
    def compiled(optimizer, model, url, name):
        return DistributedOptimizer(
            optimizer, torch.compile(model, backend="eager"), url, name=name
        )

    hub = coordinator(start_peers=2)
    a, b = learner(hub, "a"), learner(hub, "b", wrap=compiled)
    train([a, b], 2)
    assert_same(a, b, Learner().train(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inner": sgd}, "the optimizer is SGD on this peer, but Adam in the run"),
        ({"inner": lambda p: optim.Adam(list(p)[::-1])}, "entry 0 of parameter group 0"),
        ({"model": partial(mlp, 9)}, r"'0.weight' is torch.float32 \(9, 4\) on this peer"),
    ],
    ids=["optimizer", "order", "shape"],
)
def test_a_joiner_that_is_built_otherwise_is_told_how(team, learner, options, message):
    hub, a = team("a", job="one")
    a.train(1)
    joining = background(learner(hub, "b", job="one", **options).step)
    until(lambda: a.step() or joining.done())
    with pytest.raises(StateError, match=message):
        joining.result()
    assert_same(a, Learner().train(a.global_step))


def test_a_closed_optimizer_has_left_and_its_model_is_an_ordinary_one(team):
    hub, a = team("a", model=normed)
    twin = copy.deepcopy(a.train(1).model)
    twin.load_state_dict(normed().state_dict())
    assert_same(a.train(2), Learner(model=normed).train(2))
    with a.optimizer:
        pass
    with pytest.raises(gradnet.DisconnectedError):
        a.step()
    assert b"gradnet" not in pickle.dumps(a.model)
    assert hub.stats()["failed_steps"] == 0


def test_importing_gradnet_does_not_import_torch(script):
    process = script("import sys, gradnet; gradnet.connect; print('torch' in sys.modules)")
    assert (process.wait(), process.stdout) == (0, "False\n")


def test_without_torch_the_import_says_what_to_install(script):
    process = script("import sys; sys.modules['torch'] = None; import gradnet.torch")
    assert process.wait() == 1
    assert 'pip install ".[torch]"' in process.stderr
