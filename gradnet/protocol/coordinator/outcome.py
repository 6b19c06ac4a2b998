"""The arithmetic of closing a step: the rule for an attempt, and the commit for what it gave."""

import math
from collections import Counter

import msgpack
import numpy as np
import xxhash

from gradnet.protocol.coordinator.attempt import Attempt
from gradnet.protocol.coordinator.step import Step
from gradnet.protocol.fields import DataPosition
from gradnet.protocol.messages import Commit, Contribute
from gradnet.settings.models import BackwardPassConfig, is_wary
from gradnet.tensors import rules
from gradnet.tensors.framing import EXACT
from gradnet.tensors.layout import Layout, largest_value
from gradnet.tensors.norms import Norm


def rule_for(
    config: BackwardPassConfig, contributions: dict[str, Contribute], step: Step
) -> rules.Rule | None:
    """How to combine the contributions, or `None` if they weigh nothing."""
    rule = _aggregation(config, contributions, step.headroom)
    if not (rule and is_wary(config)):
        return rule
    # Buffers are outside the norm, so only a vote keeps them from being a way round its bound.
    non_gradient = _vote(config, contributions)
    scales = tuple(step.clip_factors.get(name, 1.0) for name in contributions)
    return rule._replace(non_gradient=non_gradient, scales=scales, measured=True)


def _vote(config: BackwardPassConfig, contributions: dict[str, Contribute]) -> rules.Rule:
    """The trimmed mean if that is the aggregation, and else the median. Weight buys no votes."""
    votes = [contribution.weight > 0 for contribution in contributions.values()]
    fraction = config.trim_fraction if config.aggregation == "trimmed_mean" else 0.5
    return rules.trimmed_mean(votes, int(fraction * sum(votes)))


def _aggregation(
    config: BackwardPassConfig, contributions: dict[str, Contribute], headroom: float
) -> rules.Rule | None:
    weights = [contribution.weight for contribution in contributions.values()]
    if not any(weights):
        return None
    by_samples = rules.weighted_mean(weights)
    # A contribution without samples, as after an overflow, has no part in any mean or its divisor.
    match config.aggregation:
        case "fedavg":
            return by_samples
        case "median" | "trimmed_mean":
            return _vote(config, contributions)
        case "sum":
            return rules.plain_sum(len(weights))._replace(divisor=headroom, non_gradient=by_samples)
        case "mean":
            weights = [float(weight > 0) for weight in weights]
        case "weighted_mean":
            weights = [
                config.peer_weights.get(name, 1.0) if contribution.weight else 0.0
                for name, contribution in contributions.items()
            ]
    return rules.weighted_mean(weights)._replace(non_gradient=by_samples) if any(weights) else None


def fits_once_clipped(config: BackwardPassConfig, attempt: Attempt) -> bool:
    """Whether clipping brings any result within the range of the layout's dtypes."""
    largest = min(largest_value(segment.dtype) for segment in attempt.layout.segments)
    if config.max_peer_norm and config.max_peer_norm * len(attempt.contributions) <= largest:
        return True
    return config.gradient_clipping is not None and config.gradient_clipping <= largest


def make_commit(
    config: BackwardPassConfig,
    step: Step,
    contributions: dict[str, Contribute],
    layout: Layout,
    previous: str,
    data: DataPosition | None,
) -> Commit:
    """The commit for the step's finished attempt. Without an attempt the step is skipped."""
    reduced = step.attempt.reduced if step.attempt else None
    norm = Norm.joint(reduced.layer_norms if reduced else ()).times(step.headroom)
    scale = step.headroom * norm.clip_factor(config.gradient_clipping)
    checksum = reduced.checksum if reduced else 0
    contributors = tuple(contributions)
    vote = step.attempt.rule.non_gradient if step.attempt and is_wary(config) else None
    notes = [c.note for c in contributions.values() if c.weight] or [b""]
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
        digest=_chain_digest(previous, step.number, contributors, checksum, scale, data),
        data_position=data,
        layout=layout,
        scalars=_mean_scalars(list(contributions.values()), vote),
        note=Counter(notes).most_common(1)[0][0] if vote else notes[0],
        data=step.attempt.payload if step.attempt and step.attempt.inline else None,
        compression=step.attempt.compression if step.attempt else EXACT,
    )


def _chain_digest(previous: str, step: int, *outcome: object) -> str:
    """A result's digest. Through `previous` it stands for every result up to this one."""
    return xxhash.xxh3_128_hexdigest(msgpack.packb((previous, step, *outcome)))


def _mean_scalars(contributions: list[Contribute], vote: rules.Rule | None) -> dict[str, float]:
    """Each scalar's weighted mean, or `vote`, over the peers that reported a finite value."""
    reports: dict[str, list[tuple[float, float]]] = {}
    for contribution in contributions:
        for name, value in contribution.scalars.items():
            if contribution.weight and math.isfinite(value):
                reports.setdefault(name, []).append((contribution.weight, value))
    means = {}
    for name, pairs in sorted(reports.items()):
        weights, values = zip(*pairs, strict=True)
        if vote:
            rule, mean = rules.trimmed_mean([True] * len(values), vote.trim), np.empty(1)
            rules.combine(rule, [np.array([value]) for value in values], mean)
            means[name] = mean.item()
        else:
            factors, divisor, *_ = rules.weighted_mean(weights)
            means[name] = sum(f / divisor * v for f, v in zip(factors, values, strict=True))
    return means
