"""Joining late, being away, checkpoints, and leaving last."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradnet import OutOfStepError
from tests.pytorch.support import batch
from tests.sites.training import (
    assert_all_like,
    close,
    one_process,
    sgd,
    step,
    together,
    train,
    train_until_in,
    weights,
    wide,
)

STREAMING = {"local_steps": 4, "fragments": 2, "overlap": 2}


@pytest.mark.parametrize(
    ("donor", "joiner"),
    [("fsdp 3", "fsdp 2"), ("fsdp 2", "ddp 3"), ("ddp 2", "columns 2"), ("plain 1", "hybrid 4")],
)
def test_a_site_joins_late_and_takes_the_state_of_another_mesh(run, site, donor, joiner):
    hub, (first,), sizes = run([donor], {"drift_steps": 1})
    first(train, 3)
    late = site(hub, "late", joiner, seed=1)
    steps, trained = train_until_in(hub, "late", [first, late])
    assert_all_like(one_process(hub, sizes | {"late": late.size}, steps), trained, 1e-4)
    assert not [event for event in hub.get("/events") if "drift" in str(event)]


@pytest.mark.parametrize(("donor", "joiner"), [("fsdp 3", "ddp 2"), ("ddp 2", "fsdp 3")])
def test_a_site_joins_a_streaming_diloco_run(run, site, donor, joiner):
    hub, (first,), _ = run([donor], {"drift_steps": 1}, model=wide, **STREAMING)
    first(train, 9)
    late = site(hub, "late", joiner, seed=1, model=wide, **STREAMING)
    _, trained = train_until_in(hub, "late", [first, late], stride=2, then=close)
    assert_all_like(trained[0], trained)
    assert not [event for event in hub.get("/events") if "drift" in str(event)]


class _Average:
    def __init__(self, parameters):
        self.parameters = list(parameters)
        self.means = [each.detach().clone() for each in self.parameters]

    def update(self, *_):
        for mean, parameter in zip(self.means, self.parameters, strict=True):
            mean.lerp_(parameter.detach(), 0.1)

    def state_dict(self):
        return {"means": self.means}

    def load_state_dict(self, state):
        for mean, loaded in zip(self.means, state["means"], strict=True):
            mean.copy_(loaded)


def _track(me):
    me.average = _Average(me.model.parameters())
    me.scheduler = torch.optim.lr_scheduler.ExponentialLR(me.optimizer, 0.99)
    me.optimizer.track(average=me.average, scheduler=me.scheduler)
    me.optimizer.register_step_post_hook(me.average.update)


def _tracked(me):
    means = [t.full_tensor() if isinstance(t, DTensor) else t for t in me.average.means]
    return means, me.scheduler.get_last_lr()


def test_tracked_objects_with_sharded_tensors_reach_a_joiner(run, site):
    hub, (first,), _ = run(["fsdp 3"])
    first(_track)
    first(train, 3)
    late = site(hub, "late", "fsdp 2", seed=1)
    late(_track)
    _, tracked = train_until_in(hub, "late", [first, late], then=_tracked)
    assert_all_like(tracked[0], tracked)


def _evaluate_away(me):
    with me.optimizer.away(), torch.no_grad():
        me.model(batch(0))  # After this, FSDP2 keeps the root's parameters whole.
        me.wait()
    with torch.no_grad():
        return me.optimizer.global_step, me.model(batch(0))


def _outputs(me):
    with torch.no_grad():
        return me.optimizer.global_step, me.model(batch(0))


@pytest.mark.parametrize("form", ["ddp 2", "fsdp 3"])
def test_a_site_goes_away_and_catches_up(run, form):
    _, (site, other), _ = run([form, "plain 1"])
    together([site, other], train, 2)
    site.begin(_evaluate_away)
    other(train, 6)
    site.until(_knows_of_later_steps).release()
    assert_all_like(other(_outputs)[0], site.values())


def _knows_of_later_steps(me):
    peer = me.optimizer._session.membership.peer
    return not peer or peer._calls.node.state.results.latest == 6


def _waits_for_the_end(me):
    with me.optimizer.away():
        me.wait()
    while me.optimizer.global_step < 40:
        step(me)
    return weights(me)


@pytest.mark.parametrize(("leaving", "away"), [("fsdp 3", "ddp 2"), ("ddp 2", "fsdp 3")])
def test_the_last_site_hands_the_model_to_one_that_is_away(run, leaving, away):
    _, (last, other), _ = run([leaving, away], {"retain_steps": 4})
    together([last, other], train, 2)
    other.begin(_waits_for_the_end)
    last(train, 40)
    expected = last(close)[0]
    assert_all_like(expected, other.release().values(), tolerance=0)


# Checkpoints


def _save(me, folder):
    model, optimizer = get_state_dict(me.model, me.optimizer)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)


def _load(me, folder):
    state = dict(zip(["model", "optimizer"], get_state_dict(me.model, me.optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        me.model, me.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return me.optimizer.global_step


def _finish(me, steps):
    train(me, steps, ranks=3)
    return close(me)


@pytest.mark.parametrize("options", [{}, STREAMING], ids=["every step", "streaming"])
@pytest.mark.parametrize(
    ("saver", "loader"), [("fsdp 3", "fsdp 2"), ("fsdp 2", "plain 1"), ("ddp 2", "fsdp 3")]
)
def test_a_distributed_checkpoint_resumes_the_run_on_another_mesh(
    run, tmp_path, saver, loader, options
):
    options = {"model": wide, "inner": sgd, **options}
    settings = {"compression": "topk:0.1"}  # So that the residual counts.
    _, (first,), _ = run([saver], settings, **options)
    first(train, 7, ranks=3)
    first(_save, tmp_path)
    _, (second,), _ = run([loader], settings, seed=1, **options)
    assert set(second(_load, tmp_path)) == {7}
    assert_all_like(first(_finish, 12)[0], second(_finish, 12), tolerance=1e-4)


def _whole_checkpoint(me):
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    return get_state_dict(me.model, me.optimizer, options=options)


def _load_on_rank_0(me, saved):
    model, optimizer = ({}, {}) if me.rank else saved
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(me.model, model, options=options)
    set_optimizer_state_dict(me.model, me.optimizer, optimizer, options=options)


def _own_checkpoint(me):
    return me.model.state_dict(), me.optimizer.state_dict()


def _save_own(me, folder):
    if me.optimizer.is_leader or not hasattr(me.model, "module"):  # FSDP2's ranks all save.
        torch.save(_own_checkpoint(me), folder / str(me.rank))


def _load_own(me, folder):
    model, optimizer = torch.load(folder / str(0 if hasattr(me.model, "module") else me.rank))
    me.model.load_state_dict(model)
    me.optimizer.load_state_dict(optimizer)


@pytest.mark.parametrize(
    ("form", "way"), [("fsdp 2", "whole"), ("fsdp 2", "plain"), ("ddp 2", "plain")]
)
def test_other_ways_to_save_resume_in_the_middle_of_a_round(run, tmp_path, form, way):
    _, (first,), _ = run([form], **STREAMING)
    _, (second,), _ = run([form], seed=1, **STREAMING)
    first(train, 7)
    if way == "whole":
        second(_load_on_rank_0, first(_whole_checkpoint)[0])
    else:
        first(_save_own, tmp_path)
        second(_load_own, tmp_path)
    assert_all_like(first(_finish, 12)[0], second(_finish, 12), tolerance=0)


def test_a_checkpoint_that_the_run_refuses_raises_on_every_rank(run, site, tmp_path):
    _, (first,), _ = run(["fsdp 2"])
    first(train, 5)
    first(_save, tmp_path)
    hub, (other,), _ = run(["plain 1"], seed=1)
    other(train, 2)
    errors = site(hub, "late", "fsdp 3").begin(_load, tmp_path).outcomes()
    assert [type(error) for error in errors] == [OutOfStepError] * 3


# Memory


class _Largest(TorchDispatchMode):
    """The most float32 values in any tensor with memory that is made on this thread."""

    values = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if DTensor in types:
            return NotImplemented
        made = function(*arguments, **keywords or {})
        tensors = (t for t in tree_leaves(made) if type(t) is torch.Tensor and not t.is_meta)
        self.values = max([self.values, *(tensor.nbytes // 4 for tensor in tensors)])
        return made


def _measure_steps(me):
    inner, me.largest = me.optimizer.step, _Largest()

    def measured(**keywords):
        with me.largest, warnings.catch_warnings(action="ignore"):
            inner(**keywords)

    me.optimizer.step = measured


def _largest(me):
    return me.largest.values


@pytest.mark.parametrize("options", [{}, {"local_steps": 2}], ids=["every step", "DiLoCo"])
def test_only_rank_0_ever_has_a_whole_tensor_in_steps_joins_and_outer_steps(run, site, options):
    hub, (first,), _ = run(["fsdp 3"], {"drift_steps": 2}, model=wide, **options)
    first(_measure_steps)
    first(train, 4)
    late = site(hub, "late", "fsdp 3", seed=1, model=wide, **options)
    late(_measure_steps)
    stride = options.get("local_steps", 1)
    _, largest = train_until_in(hub, "late", [first, late], stride, then=_largest)
    assert largest == [301 * 301, 101 * 301, 99 * 301] * 2
