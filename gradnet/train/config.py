"""The settings of the built-in trainer."""

from typing import Annotated

from pydantic import Field

from gradnet.settings import Settings
from gradnet.values import Count, Fraction, Items, NonNegative, Positive


class TrainerConfig(Settings):
    """How a peer turns batches into gradients, and results into updates."""

    batch_size_per_device: Count = 32
    """Samples in one batch on this peer."""
    lr: Positive = 0.05
    """The learning rate."""
    momentum: Fraction = 0.9
    """SGD's momentum."""
    weight_decay: NonNegative = 0.0
    """Weight decay, as PyTorch defines it."""


class JobConfig(TrainerConfig):
    """What `gradnet peer` trains, and for how long."""

    hidden: Annotated[tuple[Count, ...], Items] = (128,)
    """The widths of the MLP's hidden layers, as 128,64."""
    epochs: Count = 60
    """How often the group as a whole goes through the data."""
    seed: int = Field(default=0, ge=0)
    """Fixes the initial weights and the held-out rows. The same on all peers."""
