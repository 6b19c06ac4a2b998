"""What may be given as `state=`, and what happens when it fails or drifts."""

import asyncio
import threading

import numpy as np
import pytest

import gradnet
from tests.resilience.learners import Model, assert_one_model, finish, train
from tests.support.group import INLINE, full


class Torch:
    """A network with buffers, and Adam."""

    def __init__(self, torch, seed):
        torch.manual_seed(seed)
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        self.net(torch.randn(5, 3))
        self.adam = torch.optim.Adam(self.net.parameters(), lr=0.1 + seed)
        self._tensor = torch.from_numpy

    def state_dict(self):
        return {"net": self.net.state_dict(), "adam": self.adam.state_dict()}

    def load_state_dict(self, state):
        self.net.load_state_dict(state["net"])
        self.adam.load_state_dict(state["adam"])

    def gradient(self, name):
        return [parameter.detach().numpy() - ord(name) for parameter in self.net.parameters()]

    def apply(self, result):
        if not result.skipped:
            for parameter, gradient in zip(self.net.parameters(), result.gradients, strict=True):
                parameter.grad = self._tensor(gradient)
            self.adam.step()


class Slow(Model):
    """Reading its state outlasts the caller's timeout."""

    def state_dict(self):
        threading.Event().wait(0.03)
        return super().state_dict()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


async def test_a_plain_module_is_a_state(coordinator, learner, torch):
    hub, models = coordinator(), [Torch(torch, seed) for seed in range(2)]
    models[1].adam = torch.optim.Adam(models[1].net.parameters(), lr=0.1)
    pairs = zip("ab", models, strict=True)
    await train([await learner(hub.url, name, model=m, state=m.net) for name, m in pairs], 3)
    torch.testing.assert_close(*(model.net.state_dict() for model in models), rtol=0, atol=0)


async def test_a_fresh_adam_gets_the_groups_moments_and_settings(coordinator, learner, torch):
    hub = coordinator(drift_steps=1)
    a = await learner(hub.url, "a", model=Torch(torch, 0))
    await train([a], 5)
    b = await learner(hub.url, "b", model=Torch(torch, 1))
    await finish([a.start(), b.start()])
    ours, theirs = a.model.state_dict(), b.model.state_dict()
    assert ours["adam"].pop("param_groups") == theirs["adam"].pop("param_groups")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert theirs["adam"]["state"][0]["step"] == b.peer.step
    assert hub.stats()["repairs"] == 0


def test_a_state_without_the_two_methods_is_refused():
    with pytest.raises(gradnet.ConfigError, match=r"a dict has no state_dict\(\)"):
        gradnet.connect_async("http://127.0.0.1:1", state={})


@pytest.mark.parametrize(
    ("state_dict", "complaint"),
    [(lambda: {"hooks": [print]}, "at 'hooks.0'; only arrays"), (lambda: 1 / 0, "ZeroDivision")],
)
async def test_a_state_that_cannot_be_sent_is_an_error_that_can_be_mended(
    coordinator, learner, state_dict, complaint
):
    a = await learner(coordinator().url, "a")
    a.model.state_dict = state_dict
    with pytest.raises(gradnet.StateError, match=complaint):
        await a.step()
    del a.model.state_dict
    assert (await a.step()).included


async def test_a_donor_that_cannot_give_its_state_leaves_that_to_another(coordinator, learner):
    hub = coordinator()
    a, b = [await learner(hub.url, name) for name in "ab"]
    await train([a, b], 2)
    a.model.state_dict = lambda: {"hook": print}
    c = (await learner(hub.url, "c")).start()
    with pytest.raises(gradnet.StateError, match="at 'hook'"):
        await a.step()
    await finish([a.start(), b.start(), c])
    assert_one_model([a, b, c])


async def test_a_joiner_that_cannot_load_the_state_is_out_and_the_others_go_on(
    coordinator, learner
):
    hub = coordinator()
    a = (await learner(hub.url, "a")).start()
    await a.contributes()
    b = await learner(hub.url, "b", size=7)
    with pytest.raises(gradnet.StateError, match=r"load_state_dict\(\) refuses.*shape"):
        await b.step()
    with pytest.raises(gradnet.StateError, match="couldn't load"):
        await b.step()
    await finish([a])
    assert hub.stats()["members"] == 1


async def test_timeouts_shorter_than_reading_the_state_still_make_progress(coordinator, learner):
    hub = coordinator()
    a = await learner(hub.url, "a", model=Slow(INLINE, 1))
    b = await learner(hub.url, "b")
    b.last = 2
    b.start()
    for _ in range(500):
        try:
            if (await a.step(timeout=0.02)).step == 2:
                break
        except gradnet.StepTimeoutError:
            pass
    assert a.peer.step == 2
    await b.task
    assert_one_model([a, b], start=1.0)


def test_blocking_peers_give_and_take_the_state(coordinator):
    url, models = coordinator().url, [Model(4, 1), Model(4, 2)]

    def work(peer, model):
        with peer:
            while peer.step < 3:
                for result in [peer.aggregate(full(4, 100)), *peer.missed()]:
                    model.apply(result)

    peers = [gradnet.connect(url, state=model) for model in models]
    other = threading.Thread(target=work, args=[peers[0], models[0]])
    other.start()
    work(peers[1], models[1])
    other.join()
    assert [model.weights.tolist() for model in models] == [[-2] * 4] * 2


async def test_a_minority_that_drifts_is_named_counted_and_repaired(
    coordinator, learner, size, caplog
):
    hub = coordinator(drift_steps=3)
    peers = [await learner(hub.url, name, size) for name in "abc"]
    await train(peers, 3)
    peers[0].model.weights[17] += 1
    await train(peers, 5)
    for each in peers:
        each.start()
    await peers[0].reaches(lambda: peers[0].resyncs)
    await finish(peers)
    assert len({each.model.weights.tobytes() for each in peers}) == 1
    assert [each.model.loads for each in peers] == [1, 0, 0]
    assert peers[1].contributors[6] == ["b", "c"]
    assert "differs from the group's" in hub.get("/steps/6")["peers"]["a"]["reason"]
    assert [peer["repairs"] for peer in hub.get("/peers")] == [1, 0, 0]
    assert hub.stats()["repairs"] == 1
    assert "the state of a has drifted at 'weights'" in caplog.text


async def test_rounding_causes_no_repair(coordinator, learner):
    hub = coordinator(drift_steps=1)
    a, b = [await learner(hub.url, name) for name in "ab"]
    for _ in range(30):
        await asyncio.gather(a.step(), b.step())
        b.model.weights[...] = np.nextafter(b.model.weights, np.float32(np.inf))
    assert (a.model.weights != b.model.weights).all()
    assert (hub.stats()["repairs"], b.resyncs) == (0, [])


async def test_without_drift_steps_the_state_is_read_only_at_the_start(coordinator, learner):
    hub = coordinator(drift_steps="none")
    a = await learner(hub.url, "a")
    await a.step()
    a.model.state_dict = None
    await train([a], 101)
    assert a.last_included == 101
