"""Which runs made the steps behind a position.

A run that starts from a checkpoint has a new id, and inherits the steps up to that checkpoint. Two
positions share the history up to a step if the same run made that step in both.
"""

from typing import Annotated

from pydantic import Field

from gradnet.protocol.fields import Id, Ordinal

MAX_GENERATIONS = 256
"""Beyond this many runs the oldest is forgotten, and its checkpoints count as unrelated."""

Lineage = Annotated[tuple[tuple[Id, Ordinal], ...], Field(max_length=MAX_GENERATIONS)]
"""Each run's id and the first step that it made, oldest run first."""


def up_to(lineage: Lineage, step: int) -> Lineage:
    """The runs that made the steps up to and including `step`."""
    return tuple((run_id, first) for run_id, first in lineage if first <= step)


def maker_of(lineage: Lineage, step: int) -> str | None:
    """The id of the run that made `step`, if that is known."""
    makers = up_to(lineage, step)
    return makers[-1][0] if makers else None


def agree_at(one: Lineage, other: Lineage, step: int) -> bool:
    return maker_of(one, step) == maker_of(other, step)


def continued(lineage: Lineage, step: int, run_id: str) -> Lineage:
    """The lineage of the run `run_id`, which starts after `step` of `lineage`."""
    return (*up_to(lineage, step), (run_id, step + 1))[-MAX_GENERATIONS:]
