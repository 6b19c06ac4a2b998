"""The arithmetic of closing a step: the rule for an attempt, and the commit for what it gave."""

import math

from gradnet.config import BackwardPassConfig
from gradnet.protocol.messages import Commit, Contribute, chain_digest
from gradnet.protocol.step import Step
from gradnet.tensors import rules
from gradnet.tensors.framing import EXACT
from gradnet.tensors.layout import Layout, largest_value
from gradnet.tensors.norms import Norm


def rule_for(
    config: BackwardPassConfig, contributions: dict[str, Contribute], headroom: float
) -> rules.Rule | None:
    """How to combine the contributions, or `None` if they weigh nothing."""
    weights = [contribution.weight for contribution in contributions.values()]
    if not any(weights):
        return None
    by_samples = rules.weighted_mean(weights)
    match config.aggregation:
        case "fedavg":
            return by_samples
        case "sum":
            return rules.plain_sum(len(weights))._replace(divisor=headroom, beside=by_samples)
        case "mean":
            weights = [1.0] * len(weights)
        case "weighted_mean":
            weights = [config.peer_weights.get(name, 1.0) for name in contributions]
    return rules.weighted_mean(weights)._replace(beside=by_samples) if any(weights) else None


def fits_once_clipped(config: BackwardPassConfig, layout: Layout) -> bool:
    """Whether clipping brings any result within the range of the layout's dtypes."""
    largest = min(largest_value(segment.dtype) for segment in layout.segments)
    return config.gradient_clipping is not None and config.gradient_clipping <= largest


def make_commit(
    config: BackwardPassConfig,
    step: Step,
    contributions: dict[str, Contribute],
    layout: Layout,
    previous: str,
) -> Commit:
    """The commit for the step's finished attempt. Without an attempt the step is skipped."""
    reduced = step.attempt.reduced if step.attempt else None
    norm = Norm.joint(reduced.layer_norms if reduced else ()).times(step.headroom)
    scale = step.headroom * norm.clip_factor(config.gradient_clipping)
    checksum = reduced.checksum if reduced else 0
    contributors = tuple(contributions)
    return Commit(
        step=step.number,
        attempt=step.attempts,
        contributors=contributors,
        weight=sum((contribution.weight for contribution in contributions.values()), 0.0),
        grad_norm=norm.value,
        scale=scale,
        skipped=reduced is None,
        checksum=checksum,
        previous=previous,
        digest=chain_digest(previous, step.number, contributors, checksum, scale),
        layout=layout,
        scalars=_mean_scalars(list(contributions.values())),
        note=next((c.note for c in contributions.values() if c.weight), b""),
        data=step.attempt.payload if step.attempt and step.attempt.inline else None,
        compression=step.attempt.compression if step.attempt else EXACT,
    )


def _mean_scalars(contributions: list[Contribute]) -> dict[str, float]:
    """Each scalar's weighted mean over the peers that reported a finite value for it."""
    reports: dict[str, list[tuple[float, float]]] = {}
    for contribution in contributions:
        for name, value in contribution.scalars.items():
            if contribution.weight and math.isfinite(value):
                reports.setdefault(name, []).append((contribution.weight, value))
    means = {}
    for name, pairs in sorted(reports.items()):
        weights, values = zip(*pairs, strict=True)
        factors, divisor, _ = rules.weighted_mean(weights)
        means[name] = sum(f / divisor * value for f, value in zip(factors, values, strict=True))
    return means
