"""The study of the outer step trains as real peers do."""

import pytest
import torch
from torch import nn

from benchmarks.outer_step.tasks import TextMlp
from benchmarks.outer_step.training import Setting, batches_of, train
from gradnet.torch import DiLoCo
from tests.pytorch.support import each

SETTING = Setting(peers=2, rate=1, rounds=5, local_steps=4, decays=True)


@pytest.mark.parametrize("outer", [None, (0.7, 0.9)], ids=["auto", "fixed"])
def test_the_study_gives_the_loss_of_real_peers(coordinator, outer):
    task = TextMlp(*torch.tensor(list(__doc__.encode() * 200)).chunk(2))
    torch.manual_seed(3)
    initial, batches = task.initial(), batches_of(task, SETTING)
    hub = coordinator(start_peers=2, heartbeat_timeout=60)
    options = dict(zip(("outer_lr", "outer_momentum"), outer or (), strict=False))

    def loss_on(model, numbers):
        return task.losses({name: value[None] for name, value in model.items()}, numbers[None])

    def work(rank):
        model = nn.ParameterDict({name: value.clone() for name, value in initial.items()})
        inner = task.optimizer(list(model.parameters()), 1)
        with DiLoCo(inner, model, hub.url, local_steps=4, job="study", **options) as optimizer:
            for step, numbers in enumerate(batches[rank]):
                inner.param_groups[0]["lr"] = task.rates[1] * SETTING.schedule(step)
                loss_on(model, numbers).backward()
                optimizer.step()
                optimizer.zero_grad()
        return loss_on(model, task.held_out).item()

    _, studied = train(task, SETTING, [(1, 0.5), outer], seed=3)
    assert each(range(2), work) == pytest.approx([studied] * 2, rel=1e-4)
