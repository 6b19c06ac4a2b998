"""The keywords of the optimizers, beyond those of `connect`."""

from gradnet.settings import Settings
from gradnet.values import Count, Fraction, Positive


class OptimizerConfig(Settings):
    max_grad_norm: Positive | None
    accumulation_steps: Count


class DiLoCoConfig(Settings):
    max_grad_norm: Positive | None
    local_steps: Count
    outer_lr: Positive
    outer_momentum: Fraction
