"""What is done with the reducers' measures of each contribution: bounding it, and judging its peer.

A norm is known only once its contribution is all in, and summed. So one that is over the bound
costs the attempt, and the next attempt scales it down.
"""

from logging import DEBUG, INFO, WARNING

from gradnet.monitor.outliers import Standing, judge
from gradnet.protocol.coordinator.attempt import Attempt
from gradnet.protocol.coordinator.members import Roster
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.step import Step
from gradnet.protocol.coordinator.steps import Steps
from gradnet.settings.models import CoordinatorConfig
from gradnet.tensors.norms import Norm

MAX_CLIPS = 2
"""A contribution that outgrows so many clip factors in one step is left out. An honest one can
outgrow its first: what error feedback adds to it depends on who else is in the attempt."""


class PeerNormLimit:
    def __init__(self, config: CoordinatorConfig, roster: Roster, steps: Steps, out: Outbox):
        self._bound = config.max_peer_norm
        self._roster = roster
        self._steps = steps
        self._out = out

    def enforce(self, step: Step) -> None:
        """Drop an attempt whose result holds more of some contribution than the bound allows."""
        attempt = step.attempt
        if not (self._bound and attempt and attempt.reduced):
            return
        factors = {name: m.norm.clip_factor(self._bound) for name, m in attempt.measures.items()}
        over = [name for name, factor in factors.items() if factor < step.clip_factors.get(name, 1)]
        if not over:
            return
        self._steps.attempts.drop(step)
        step.headroom = 1.0
        for name in (name for name in over if name in step.contributions):
            step.clips[name] = step.clips.get(name, 0) + 1
            if step.clips[name] > MAX_CLIPS:
                self._steps.rule_out(name, "its gradient grows with each attempt (max_peer_norm)")
            else:
                step.clip_factors[name] = factors[name]

    def review(self, step: Step) -> None:
        """Take note of a step that is about to commit."""
        attempt = step.attempt
        if not (attempt and attempt.reduced and attempt.rule.measured):
            return
        measures, standings = attempt.measures, dict[str, Standing]()
        for name, measure in measures.items():
            if part := step.parts.get(name):
                part.grad_norm = measure.norm.value
            if member := self._roster.last_named(name):
                standings[name] = member.standing
                if name in step.clip_factors:
                    member.clipped += 1
                    self._tell_of_clip(step, name, measure.norm, first=member.clipped == 1)
        for name in judge(standings, measures, _centre_of(attempt)):
            self._tell_of_change(step, name, standings[name])

    def _tell_of_clip(self, step: Step, name: str, norm: Norm, first: bool) -> None:
        text = (
            f"step {step.number} scales down the gradient of {name}: its norm of {norm.value:.3g} "
            f"is over max_peer_norm={self._bound:g}, which takes another attempt each time"
        )
        self._out.log(WARNING if first else DEBUG, text)

    def _tell_of_change(self, step: Step, name: str, standing: Standing) -> None:
        if standing.outlier:
            text = f"step {step.number}: {name} is an outlier: {standing.outlier}"
            self._out.log(WARNING, text, "outlier", name)
        else:
            text = f"step {step.number}: {name} is no longer an outlier"
            self._out.log(INFO, text, "recovered", name)


def _centre_of(attempt: Attempt) -> Norm:
    """The norm of what the distances were measured from."""
    norms = attempt.reduced.layer_norms if attempt.reduced else ()
    return Norm.joint(norms).times(1 / attempt.rule.gain)
