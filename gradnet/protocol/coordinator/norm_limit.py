"""`max_peer_norm`: the bound on each contribution's norm.

A norm is known only once its contribution has been summed. So a contribution that is over the
bound costs the attempt, and the next attempt scales it down.
"""

from gradnet.protocol.coordinator.attempts import Attempts
from gradnet.protocol.coordinator.step import Standing, Step

MAX_CLIPS = 2
"""A contribution that outgrows this many clip factors in one step is left out. An honest one can
outgrow its first: what error feedback adds to it depends on who else is in the attempt."""


def enforce_norm_limit(bound: float, step: Step, attempts: Attempts) -> None:
    """Drop an attempt whose result holds more of some contribution than `bound` allows."""
    if step.norms_checked or not (step.attempt and (measures := step.attempt.measures)):
        return
    step.mark_norms_checked()
    factors = {name: measure.norm.clip_factor(bound) for name, measure in measures.items()}
    over = [name for name, factor in factors.items() if factor < step.peers[name].clip_factor]
    if over:
        attempts.drop(step)
        step.set_headroom(1.0)
    for name in (name for name in over if name in step.contributions):
        if step.peers[name].clips < MAX_CLIPS:
            step.clip(name, factors[name])
        else:
            reason = "its gradient grows with each attempt (max_peer_norm)"
            step.leave_out(name, Standing.UNUSABLE, reason)
