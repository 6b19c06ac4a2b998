"""What a worker is told to do."""

from typing import NamedTuple

CONTEXT, BATCH = 32, 16
"""Characters in a window of text, and windows in a peer's batch."""


class Entrant(NamedTuple):
    """A system and its settings."""

    system: str
    """`alone`, `ddp`, `torchft`, `gradnet`, or `diloco` for gradnet's."""
    lr: float = 0.01
    accumulation: int = 1
    """DDP's batches for one update."""
    compression: str = "none"
    """For DDP it may be `fp16` or `powersgd:RANK`."""
    local_steps: int = 1
    fragments: int = 1
    overlap: int = 0
    outer: tuple[float, float] | None = None
    """The outer rate and momentum, if gradnet isn't to find them."""
    mixing: float = 0.0
    """torchft's `fragment_update_alpha`."""

    def __str__(self) -> str:
        given = {k: v for k, v in self._asdict().items() if v != self._field_defaults.get(k)}
        return ", ".join(f"{k} {v}" for k, v in ({"lr": self.lr} | given).items() if k != "system")


class Job(NamedTuple):
    entrant: Entrant
    steps: int
    """Updates. The learning rate rises over the first twentieth of them, and then falls to 0."""
    seed: int = 0
    """Of the first weights and the batches."""
    batch_seconds: float | None = None
    """If given, a sleep stands in for computing a batch, and the gradients are made up."""
    width: int = 64
    layers: int = 1
    light: bool = False
    """Plain SGD without clipping, where four peers' AdamW would keep the cores busy."""


class Outcome(NamedTuple):
    step_seconds: float
    link_bytes: float
    """Sent and received by a peer for each step. Both are of the job's last half."""
    losses: list[tuple[int, float]]
    """Steps, and the held-out loss of the group's model then."""
    parameters: int
    extra_seconds: float
    """What the first half took beyond that, as for connecting and measuring the links."""

    def seconds(self, steps: float) -> float:
        return self.extra_seconds + steps * self.step_seconds
