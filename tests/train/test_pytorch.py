import numpy as np
import pytest

from tests.train.support import CLASS_WEIGHTS, WEIGHTED, assert_close, batch, step_alone, trainer

torch = pytest.importorskip("torch")
F = torch.nn.functional

ADAMW = {"lr": 0.005, "eps": 1e-3, "weight_decay": 0.2}
OPTIMIZERS = {
    "plain sgd": ({"momentum": 0}, "SGD", {"lr": 0.05}),
    "sgd": (
        {"lr": 0.02, "weight_decay": 0.1},
        "SGD",
        {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1},
    ),
    "default adamw": ({"optimizer": "adamw"}, "AdamW", {}),
    "adamw": (
        {"optimizer": "adamw", "beta1": 0.7, "beta2": 0.9, **ADAMW},
        "AdamW",
        {"betas": (0.7, 0.9), **ADAMW},
    ),
}
LOSSES = {
    "mse": ({"loss": "mse", "outputs": 1}, F.mse_loss),
    "mse of several": ({"loss": "mse", "outputs": 3}, F.mse_loss),
    "cross entropy": ({}, F.cross_entropy),
    "weighted": (WEIGHTED, lambda out, y: F.cross_entropy(out, y, torch.tensor(CLASS_WEIGHTS))),
}


def follow(own, optimizer, loss_of, clip=lambda _: None, targets=None):
    """Take 100 steps beside PyTorch."""
    params = {name: torch.tensor(value, requires_grad=True) for name, value in own.params.items()}
    optimizer = optimizer(params.values())
    for step in range(100):
        x, y = batch(16, step)
        y = np.sin(x[:, :targets]) if targets else y
        hidden = torch.tensor(x) @ params["w0"] + params["b0"]
        assert hidden.abs().min() > 5e-6, "so near ReLU's kink, rounding decides the gradient"
        loss = loss_of(hidden.relu() @ params["w1"] + params["b1"], torch.tensor(y))
        optimizer.zero_grad()
        loss.backward()
        clip(list(params.values()))
        optimizer.step()
        assert step_alone(own, (x, y)).loss == pytest.approx(loss.item(), rel=2e-5)
    assert_close(own.params, {name: value.detach() for name, value in params.items()}, atol=5e-6)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.slow
def test_100_steps_agree_with_pytorch(optimizer, loss):
    (settings, kind, arguments), (loss_settings, loss_of) = OPTIMIZERS[optimizer], LOSSES[loss]
    follow(
        trainer(**settings, **loss_settings),
        lambda params: getattr(torch.optim, kind)(params, **arguments),
        loss_of,
        targets=loss_settings.get("outputs"),
    )


def test_both_kinds_of_clipping_agree_with_pytorch():
    def clip(params):
        torch.nn.utils.clip_grad_norm_(params, 0.4)
        torch.nn.utils.clip_grad_value_(params, 0.08)

    own = trainer(gradient_clip=0.4, grad_clip=0.08)
    follow(own, lambda params: torch.optim.SGD(params, 0.05, 0.9), F.cross_entropy, clip)
