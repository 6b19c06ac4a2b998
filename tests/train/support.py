"""Data, and trainers joined without a network."""

import numpy as np

import gradnet
from gradnet.train.mlp import mlp
from gradnet.train.trainer import Trainer

FEATURES = 5
CLASSES = 3
CLASS_WEIGHTS = (0.2, 1.0, 7.0)
WEIGHTED = {"loss": "weighted_cross_entropy", "class_weights": CLASS_WEIGHTS}


def batch(size, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((size, FEATURES), np.float32), rng.integers(CLASSES, size=size)


def compiled(model, outputs=CLASSES, **settings):
    config = gradnet.DiffCompilerConfig(**{"grad_clip": None, **settings})
    return gradnet.compile_model(model, config, outputs=outputs)


def linear(net, x):
    return x @ net.param("w", (x.shape[1], net.outputs)) + net.param("b", net.outputs)


def trainer(model=None, outputs=CLASSES, grad_clip=None, name="", **settings):
    return Trainer(
        model or mlp([8]),
        gradnet.TrainerConfig(**{"optimizer": "sgd", **settings}),
        gradnet.DiffCompilerConfig(grad_clip=grad_clip),
        example=np.zeros((1, FEATURES)),
        outputs=outputs,
        name=name,
    )


def step_alone(trainer, *batches):
    """What a run of one peer does."""
    for x, y in batches:
        trainer.add(x, y)
    gradients, weight, scalars = trainer.hand_over()
    same = {"step": 1, "contributors": ["a"], "grad_norm": 0.0, "included": True, "digest": ""}
    return trainer.apply(
        gradnet.Result(
            gradients=gradients, weight=weight, scalars=scalars, skipped=not weight, **same
        )
    )


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=rtol, atol=atol, err_msg=name)


def finite_differences(model, params, x, y):
    """Of the loss, for float64 parameters."""
    gradients = {name: np.zeros_like(value) for name, value in params.items()}
    for name, value in params.items():
        for index in np.ndindex(value.shape):
            for direction in (1, -1):
                moved = value.copy()
                moved[index] += direction * 1e-6
                loss, _ = model({**params, name: moved}, x, y, seed=0)
                gradients[name][index] += direction * loss / 2e-6
    return gradients


def assert_matches_finite_differences(model):
    x, y = batch(4)
    rng = np.random.default_rng(1)
    params = {name: rng.normal(0, 0.5, value.shape) for name, value in model.init(x).items()}
    _, gradients = model(params, x, y, seed=0)
    assert all(np.any(gradient) for gradient in gradients.values())
    assert_close(gradients, finite_differences(model, params, x, y), atol=1e-7)
