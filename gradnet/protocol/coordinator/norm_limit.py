"""`max_peer_norm`: the bound on each contribution's norm.

A norm is known only once its contribution has been summed. So a contribution that is over the
bound costs the attempt, and the next attempt scales it down.
"""

from collections.abc import Callable
from logging import DEBUG, WARNING

from gradnet.protocol.actions import Outbox
from gradnet.protocol.coordinator.members import Membership
from gradnet.protocol.coordinator.step import Standing, Step

MAX_CLIPS = 2
"""A contribution that outgrows so many clip factors in one step is left out. An honest one can
outgrow its first: what error feedback adds to it depends on who else is in the attempt."""


class PeerNormLimit:
    def __init__(
        self, bound: float | None, members: Membership, drop: Callable[[Step], None], out: Outbox
    ) -> None:
        self._bound = bound
        self._members = members
        self._drop_attempt = drop
        self._out = out

    def enforce(self, step: Step) -> None:
        """Drop an attempt whose result holds more of some contribution than the bound allows."""
        if not (self._bound and step.attempt):
            return
        measures = step.attempt.measures
        factors = {name: m.norm.clip_factor(self._bound) for name, m in measures.items()}
        over = [name for name, factor in factors.items() if factor < step.peers[name].clip_factor]
        if not over:
            return
        self._drop_attempt(step)
        step.set_headroom(1.0)
        for name in (name for name in over if name in step.contributions):
            if step.peers[name].clips < MAX_CLIPS:
                step.clip(name, factors[name])
            else:
                reason = "its gradient grows with each attempt (max_peer_norm)"
                step.leave_out(name, Standing.UNUSABLE, reason)

    def count_clips(self, step: Step) -> None:
        """Count and log the contributions that a committed step has scaled down."""
        for name, measure in step.attempt.measures.items() if step.attempt else ():
            if step.peers[name].clip_factor < 1 and (member := self._members.last_named(name)):
                member.count_clip()
                text = (
                    f"step {step.number} scales down the gradient of {name}: its norm of "
                    f"{measure.norm.value:.3g} is over max_peer_norm={self._bound:g}, which takes "
                    "another attempt each time"
                )
                self._out.log(WARNING if member.clipped == 1 else DEBUG, text)
