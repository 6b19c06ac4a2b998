"""The settings of the built-in trainer and its compiler.

A field's docstring is its help text on the command line.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_serializer, model_validator

from gradnet.settings import Settings
from gradnet.tensors.accumulation import GradientScalingStrategy, Scaling
from gradnet.values import AnyCase, Count, Fraction, Items, NonNegative, OrNone, Positive

MLP = "mlp"
LossName = Literal["mse", "cross_entropy", "weighted_cross_entropy"]

# Settings that have an effect only under one value of another.
_NEEDS = {
    "momentum": ("optimizer", "sgd"),
    "beta1": ("optimizer", "adamw"),
    "beta2": ("optimizer", "adamw"),
    "eps": ("optimizer", "adamw"),
    "class_weights": ("loss", "weighted_cross_entropy"),
    "hidden": ("model", MLP),
}


def _by_optimizer(**defaults: float) -> Any:
    return Field(default_factory=lambda values: defaults[values["optimizer"]])


def _model_name(text: str) -> str:
    text = text.strip()
    if text.lower() == MLP:
        return MLP
    module, _, function = text.rpartition(":")
    if not module or not function.isidentifier():
        raise ValueError("expected mlp, or MODULE:FUNCTION such as my_models:resnet")
    return text


class DiffCompilerConfig(Settings):
    """How a model function is differentiated."""

    gradient_checkpointing: bool = True
    """Keep activations only at block boundaries, and recompute the rest."""
    straight_through: bool = True
    """Round, sign and choice are hard going forward. Without it they are smooth in training."""
    gumbel_temperature: Positive = 1.0
    """The temperature in softmax((logits + Gumbel noise) / temperature), a choice's surrogate."""
    grad_clip: Annotated[Positive | None, OrNone] = 10.0
    """Clamp each element of the gradient to this size, or none. In a run: of the aggregate."""


class LossConfig(Settings):
    """What is minimized."""

    loss: Annotated[LossName, AnyCase] = "cross_entropy"
    """mse, cross_entropy or weighted_cross_entropy."""
    class_weights: Annotated[tuple[NonNegative, ...], Items] = ()
    """For weighted_cross_entropy: a weight for each class in order, as 1,5."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for key in self._idle():
            if key in self.model_fields_set and getattr(self, key) != ():
                other, needed = _NEEDS[key]
                raise ValueError(
                    f"{key} has no effect with {other} {getattr(self, other)}; "
                    f"it needs {other} {needed}"
                )
        if self.loss == "weighted_cross_entropy" and not any(self.class_weights):
            raise ValueError("loss weighted_cross_entropy needs class_weights, not all of them 0")
        return self

    @model_serializer(mode="wrap")
    def _without_idle(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """A dump can be loaded again, as it leaves out what would be refused."""
        idle = self._idle()
        return {key: value for key, value in dump(self).items() if key not in idle}

    def _idle(self) -> list[str]:
        return [
            key for key, (other, value) in _NEEDS.items() if getattr(self, other, value) != value
        ]


class TrainerConfig(LossConfig):
    """How a peer turns batches into gradients, and results into updates."""

    batch_size_per_device: Count = 32
    """Samples in one micro-batch on this peer."""
    accumulation_steps: Count = 1
    """Micro-batches in one contribution of this peer."""
    scaling: Scaling = GradientScalingStrategy.DYNAMIC
    """How micro-batches are combined: dynamic (by their sizes), average or sum."""
    gradient_clip: Annotated[Positive | None, OrNone] = None
    """Bound on the L2 norm of this peer's own gradient, before it is sent."""
    optimizer: Annotated[Literal["sgd", "adamw"], AnyCase] = "sgd"
    """sgd or adamw, as PyTorch defines them."""
    lr: Positive = _by_optimizer(sgd=0.05, adamw=0.001)
    """The learning rate. Default: 0.05 for sgd, 0.001 for adamw."""
    weight_decay: NonNegative = _by_optimizer(sgd=0.0, adamw=0.01)
    """Added to the gradient by sgd, decoupled in adamw. Default: 0 for sgd, 0.01 for adamw."""
    momentum: Fraction = 0.9
    """For sgd: the momentum."""
    beta1: Fraction = 0.9
    """For adamw: the decay of the gradient's running mean."""
    beta2: Fraction = 0.999
    """For adamw: the decay of its square's running mean."""
    eps: Positive = 1e-8
    """For adamw: added to the denominator."""


class JobConfig(DiffCompilerConfig, TrainerConfig):
    """What `gradnet peer` trains, and for how long."""

    model: Annotated[str, AfterValidator(_model_name)] = MLP
    """mlp, or your own model as MODULE:FUNCTION or FILE.py:FUNCTION."""
    hidden: Annotated[tuple[Count, ...], Items] = (128,)
    """The widths of the MLP's hidden layers, as 128,64."""
    epochs: Count = 60
    """How often the group as a whole goes through the data."""
    seed: int = Field(default=0, ge=0)
    """Fixes the initial weights and the held-out rows. The same on all peers."""
