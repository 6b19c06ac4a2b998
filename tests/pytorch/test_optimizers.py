"""The wrapper takes any optimizer, and is one."""

import copy
import pickle
import random
import time
from collections import defaultdict, deque
from functools import partial

import numpy as np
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


class Lookahead(optim.Optimizer):
    """It shares its base's groups. Its `state_dict()` lacks its slow weights and its counter."""

    def __init__(self, parameters):
        self.base_optimizer = sgd(parameters)
        super().__init__(self.base_optimizer.param_groups, {})
        self.param_groups, self.count = self.base_optimizer.param_groups, 0

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("slow", parameter.clone())
        self.base_optimizer.step()
        self.count += 1
        for parameter, state in self.state.items() if self.count % 3 == 0 else ():
            parameter.copy_(state["slow"].lerp_(parameter, 0.5))

    def state_dict(self):
        return self.base_optimizer.state_dict()

    def load_state_dict(self, state_dict):
        self.base_optimizer.load_state_dict(state_dict)


class Chain(optim.Optimizer):
    """Each parameter has an optimizer of its own, which is given the rate at each step."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.parts = [optim.Adam([parameter]) for parameter in self.param_groups[0]["params"]]

    def step(self):
        for part in self.parts:
            part.param_groups[0]["lr"] = self.param_groups[0]["lr"]
            part.step()


class Untidy(optim.Optimizer):
    """Keeps what decides its updates in attributes, in its groups and under odd keys."""

    def __init__(self, parameters):
        defaults = {"lr": 0.05, "k": 0, "d": torch.ones(()), "mode": "even", "past": [], "u": None}
        super().__init__([{"params": [parameter]} for parameter in parameters], defaults)
        self.noise = torch.Generator().manual_seed(torch.initial_seed())
        self.dice, self.coins = random.Random(1), np.random.default_rng(2)
        self.norms, self.visits = deque(maxlen=3), defaultdict(int)
        self.total, self.log, self.device = torch.zeros(2), print, torch.device("cpu")

    @torch.no_grad()
    def step(self):
        self.stepped_at = time.monotonic()
        self.state["steps"] = self.state.get("steps", torch.zeros(1)).add_(1)
        for group in self.param_groups:
            (parameter,) = group["params"]
            norm, state = parameter.grad.norm(), self.state[parameter]
            self.norms.append(norm.item())
            self.visits[id(parameter)] += 1
            self.total += norm
            group["k"], group["d"] = group["k"] + 1, group["d"] * 0.9 + norm
            group["mode"], group["past"] = ("even", "odd")[group["k"] % 2], [*group["past"], 1]
            group["u"] = parameter.grad.clone() if group["u"] is None else group["u"].mul_(0.5)
            state["kind"], state["signs"] = state.get("kind", "sign"), [parameter.grad.sign().int()]
            factors = [self.dice.random(), self.coins.random(), *self.norms, self.total[0]]
            factors += [self.visits[id(parameter)], self.state["steps"][0], group["d"]]
            factors += [len(group["mode"]), len(group["past"]), len(state["kind"])]
            noise = torch.rand(parameter.shape, generator=self.noise)
            parameter -= group["lr"] * (parameter.grad * noise + group["u"]) / sum(factors)


def assert_same_weights(first, *others):
    for other in others:
        ours, theirs = first.model.state_dict(), other.model.state_dict()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


falling = partial(optim.lr_scheduler.ExponentialLR, gamma=0.9)


@pytest.mark.parametrize("inner", [Lookahead, Chain, Untidy])
def test_state_that_no_checkpoint_holds_survives_an_absence_and_reaches_a_joiner(
    team, learner, caplog, inner
):
    options = {"inner": inner, "schedule": falling}
    hub, a, b = team("ab", {"drift_steps": 1}, **options)
    train([a, b], 2)
    with b.optimizer.away():
        a.train(4).stop()
    c = learner(hub, "c", seed=1, **options)
    steps = train_until_in(c, b) + 4
    b.stop()
    assert_same_weights(c.train(steps), Learner(**options).train(steps))
    assert (hub.stats()["repairs"], "learning rate" in caplog.text) == (0, False)


def test_an_optimizer_around_another_steps_with_the_rate_that_it_shows_after_loading(
    team, tmp_path
):
    _, first = team("a", inner=Lookahead, schedule=falling)
    first.train(3).save(tmp_path / "saved")  # Its slow weights equal the fast ones just now.
    _, second = team("a", inner=Lookahead, schedule=falling, seed=1)
    (group,) = second.optimizer.param_groups
    second.load(tmp_path / "saved")
    assert second.optimizer.base_optimizer.param_groups[0] is group
    assert_same_weights(second.train(7), Learner(inner=Lookahead, schedule=falling).train(7))
