import pytest

import gradnet
from gradnet.train.config import JobConfig


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adamw", "momentum": 0.9}, "momentum has no effect with optimizer adamw"),
        (
            {"optimizer": "sgd", "beta1": 0.8},
            "beta1 has no effect with optimizer sgd; it needs optimizer adamw",
        ),
        ({"optimizer": "sgd", "beta2": 0.8}, "beta2 has no effect"),
        ({"optimizer": "sgd", "eps": 1e-6}, "eps has no effect"),
        ({"loss": "mse", "class_weights": [1, 2]}, "it needs loss weighted_cross_entropy"),
        ({"class_weights": "a=-1"}, "expected balanced, or weights"),
        ({"class_weights": "balanced", "task": "regression"}, "class_weights is for classes"),
        ({"data": "a.csv"}, "--data needs --label"),
        ({"ignore": "id"}, "--ignore needs --data"),
        ({"loss": "weighted_cross_entropy"}, "needs class_weights"),
        ({"loss": "weighted_cross_entropy", "class_weights": "0,0"}, "not all of them 0"),
        ({"loss": "weighted_cross_entropy", "class_weights": "1,-1"}, "for class_weights"),
        ({"optimizer": "adam"}, "did you mean adamw"),
        ({"lr": 0}, "for lr"),
        ({"gumbel_temperature": 0}, "for gumbel_temperature"),
        ({"model": "mine:model", "hidden": 8}, "hidden has no effect with model mine:model"),
        ({"gumbel_temperature": 0.5}, "gumbel_temperature has no effect with model mlp"),
        ({"straight_through": False}, "straight_through has no effect with model mlp"),
        ({"checkpoint_interval": "5s"}, "checkpoint_interval has no effect without --out"),
        ({"model": "mine.model"}, "MODULE:FUNCTION"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, message):
    with pytest.raises(gradnet.ConfigError, match=message):
        JobConfig(**settings)


def test_choices_may_be_typed_in_any_case_and_defaults_follow_the_optimizer():
    config = gradnet.TrainerConfig(optimizer=" AdamW", loss="Cross-Entropy", scaling="SUM")
    assert (config.optimizer, config.loss, config.scaling) == ("adamw", "cross_entropy", "sum")
    assert (config.lr, config.weight_decay) == (0.001, 0.01)


@pytest.mark.parametrize("settings", [{}, {"optimizer": "adamw", "model": "a:b", "eps": 1e-3}])
def test_a_dump_can_be_loaded_again(settings):
    config = JobConfig(**settings)
    assert JobConfig(**config.model_dump(mode="json")).model_dump() == config.model_dump()


def test_settings_and_the_coordinator_need_no_autograd(script):
    process = script("""
        import sys, gradnet, gradnet.cli.coordinator
        gradnet.TrainerConfig(), gradnet.DiffCompilerConfig(), gradnet.GradientAccumulator(2)
        assert "autograd" not in sys.modules
        assert all(getattr(gradnet, name) for name in gradnet.__all__)
    """)
    assert process.wait() == 0, process.output
