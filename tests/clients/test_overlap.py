"""Under the integrations too, gradients travel during the backward pass."""

import pytest
from torch import nn

import gradnet.torch.overlap
from tests.clients.peers import assert_one_model
from tests.clients.scripts import common, with_accelerate, with_lightning, with_trainer


def as_if_on_an_accelerator(script, *arguments, **keywords):
    """With a network whose gradient is too large to go in one message."""
    build = common.Network.__init__

    def build_wide(self, *arguments):
        build(self, *arguments)
        self.layers = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300), nn.Linear(300, 2))

    common.Network.__init__, gradnet.torch.overlap.COMPUTING_FRACTION = build_wide, 1e9
    return script(*arguments, **keywords)


@pytest.mark.parametrize(
    ("script", "accumulation"),
    [
        (with_trainer.classify, "gradient_accumulation_steps"),
        (with_lightning.classify, "accumulate_grad_batches"),
        (with_accelerate.classify, "accumulation"),
    ],
    ids=["Trainer", "Lightning", "accelerate"],
)
def test_all_steps_but_the_first_overlap(runs, tmp_path, script, accumulation):
    settings = {"max_steps": 5, accumulation: 2}
    assert_one_model(*runs.together(as_if_on_an_accelerator, script, tmp_path, 2, **settings))
    assert {record["step"] for record in runs.hosted.get("/steps") if record["overlapped"]} == {
        2,
        3,
        4,
        5,
    }
