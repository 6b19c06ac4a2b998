"""Phases: the kinds of step that a training loop makes in turn, such as the two of a GAN.

A step sums the contributions of one phase only. Seniority decides which, so that a joiner, whose
loop may begin with any phase, never decides against a peer that is in the rhythm.
"""

from collections import Counter
from collections.abc import Iterable

from gradnet.protocol.coordinator.members import Membership
from gradnet.protocol.messages import Contribute


def by_seniority(members: Membership, names: Iterable[str]) -> list[str]:
    """The longest `streak` comes first, and then the oldest member."""

    def rank(name: str) -> tuple[int, float]:
        member = members.last_named(name)
        return (-member.streak, member.joined_at) if member else (1, 0.0)

    return sorted(sorted(names), key=rank)


def leading_phase(members: Membership, contributions: dict[str, Contribute], by_vote: bool) -> str:
    """The phase of the most senior contribution. Empty ones count only if all are empty.

    Where peers may be faulty it goes `by_vote`, and seniority only breaks a tie.
    """
    phases = {contribution.phase for contribution in contributions.values()}
    if len(phases) == 1:
        return phases.pop()
    names = [name for name, each in contributions.items() if not each.empty] or contributions
    ranked = [contributions[name].phase for name in by_seniority(members, names)]
    return Counter(ranked).most_common(1)[0][0] if by_vote else ranked[0]
