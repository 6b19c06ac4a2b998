"""Leases of the shared data set: who holds which samples, and which the epoch still lacks.

Each sample counts once because of one check: a contribution is summed only if its leases are
still to do and nobody else's. Who holds what is mere planning, and isn't journaled.
"""

from collections import deque
from logging import WARNING

from gradnet.protocol import messages as m
from gradnet.protocol.coordinator.members import MemberRecord, Roster
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.step import Step
from gradnet.protocol.coordinator.steps import Steps
from gradnet.protocol.fields import DataPosition, DataSet
from gradnet.protocol.ranges import Range, Ranges, common, count, merged, without

MAX_STRIKES = 3
"""Samples that were in this many non-finite batches are dropped from the epoch."""
MAX_FRAGMENTS = 2**16
"""No peer may cut the epoch into more pieces. Every commit lists them."""


class CoordinatorLeases:
    def __init__(self, roster: Roster, steps: Steps, out: Outbox) -> None:
        self._roster = roster
        self._steps = steps
        self._out = out
        self._declared: DataPosition | None = None  # Until a commit carries it.
        self._held: dict[str, Ranges] = {}
        self._requests: list[tuple[MemberRecord, m.Borrow]] = []
        self._struck: list[Ranges] = [()] * MAX_STRIKES  # At least once, at least twice, ...
        self._failed: dict[str, Ranges] = {}  # By each member that borrows: what it has struck.

    @property
    def position(self) -> DataPosition | None:
        return self._steps.history.position.data or self._declared

    @property
    def withholding(self) -> bool:
        """Whether a request for a lease is unanswered."""
        return bool(self._requests)

    def reclaim(self, hello: m.Hello) -> Ranges:
        """Which of its leases a peer that is about to be seated may keep."""
        history, name = self._steps.history, hello.name
        missed = history.commit(hello.claimed.step + 1)
        # If a step went on without it, its leases may be another's who has yet to return.
        included = bool(missed and missed.includes(name, hello.instance))
        current = hello.claimed.step + included >= history.latest
        if hello.data_set and self._declare(hello.data_set) == hello.data_set and current:
            self._held[name] = common(self._free(name), hello.leases)
        return self._held.get(name, ())

    def remove(self, name: str) -> None:
        self._held.pop(name, None)
        self._failed.pop(name, None)
        self._requests = [request for request in self._requests if request[0].name != name]

    def borrow(self, member: MemberRecord, request: m.Borrow) -> None:
        self._failed.setdefault(member.name, ())
        self._requests = [other for other in self._requests if other[0] is not member]
        self._requests.append((member, request))

    def release(self, member: MemberRecord, release: m.Release) -> None:
        held = self._held.get(member.name, ())
        if len(held) + len(release.leases) + len(self._struck[0]) > 2 * MAX_FRAGMENTS:
            self._revoke(member)
            return
        if release.failed:
            member.suspect = True
            self._strike(member.name, common(held, release.leases))
        self._held[member.name] = without(held, release.leases)

    def contributed(self, member: MemberRecord, contribution: m.Contribute) -> None:
        name, leases = member.name, contribution.leases
        if contribution.empty:  # Whatever it holds, it has lost sight of.
            self._revoke(member)
        elif leases and not self._plainly_its_own(name, leases):
            free = self._free(name)
            if not _within(free, leases):
                self._steps.rule_out(name, "its leases are spent, or have gone to another peer")
            elif len(without(free, leases)) > max(len(free), MAX_FRAGMENTS):
                reason = f"its leases cut the epoch into over {MAX_FRAGMENTS} pieces"
                self._steps.rule_out(name, reason)

    def advance(self, hold: bool) -> None:
        """Take leases from peers that steps don't wait for. Answer requests, unless told not to."""
        for name, member in self._roster.unawaited.items():
            if self._held.get(name):
                self._revoke(member)
        while self._requests and not hold:
            member, request = self._requests.pop(0)
            ours = self._declare(request.data_set)
            if ours != request.data_set:
                refusal = (
                    f"this peer's data set has {request.data_set.size} samples and seed "
                    f"{request.data_set.seed}, but the run's has {ours.size} and seed {ours.seed}"
                )
                self._out.send(member.channel_id, m.Lent((), refusal=refusal))
            else:
                free = self._free() if member.state == "active" else ()
                self._out.send(
                    member.channel_id, m.Lent(self._lend(member.name, free, request.size))
                )

    def settle(self, step: Step) -> DataPosition | None:
        """Where the run stands in its data once `step` has committed."""
        if not (position := self.position):
            return None
        for name in sorted(step.non_finite):
            self._strike(name, merged(step.contributions[name].leases))
        spent = [lease for used in (step.outcome or {}).values() for lease in used.leases]
        todo = without(position.todo, spent)
        if dropped := common(todo, self._struck[-1]):
            todo = without(todo, dropped)
            self._report(dropped, position)
        if not todo:
            size = position.data_set.size
            todo = (((position.epoch + 1) * size, (position.epoch + 2) * size),)
            self._struck = [()] * MAX_STRIKES
            self._failed = dict.fromkeys(self._failed, ())
        for name, held in self._held.items():
            used = step.contributions[name].leases if name in step.contributions else ()
            self._held[name] = common(without(held, used), todo)
        return DataPosition(position.data_set, todo, position.dropped + count(dropped))

    def lend_ahead(self, contributions: dict[str, m.Contribute]) -> None:
        """Replace the leases just spent, so that the next ones cost no round trip."""
        if not self.position:
            return
        members = self._roster.members
        wanted = {
            name: len(used.leases)
            for name, used in contributions.items()
            if used.lease_size and name in members and members[name].state == "active"
            if not self._not_for(name)  # Such a one asks, and is steered round what it struck.
        }
        lent: dict[str, list[Range]] = {name: [] for name in wanted}
        free = list(reversed(self._free())) if wanted else []
        turns = deque(name for name, number in wanted.items() if number)
        while turns and free:
            name, (start, stop) = turns.popleft(), free.pop()
            end = min(stop, start + contributions[name].lease_size)
            lent[name].append((start, end))
            if end < stop:
                free.append((end, stop))
            if len(lent[name]) < wanted[name]:
                turns.append(name)
        for name, leases in lent.items():
            if leases:
                self._held[name] = merged([*self._held.get(name, ()), *leases])
                self._out.send(members[name].channel_id, m.Lent(tuple(leases), ahead=True))

    def _declare(self, data_set: DataSet) -> DataSet:
        """The run's data set: the first that any peer named."""
        self._declared = self.position or DataPosition(data_set, ((0, data_set.size),))
        return self._declared.data_set

    def _plainly_its_own(self, name: str, leases: Ranges) -> bool:
        """The usual case, told without looking at every other peer. What one holds is free to it:
        it was lent from what was free, and each commit cuts it down to what is left to do.
        """
        pieces = len(self.position.todo) + len(leases) if self.position else 0
        return pieces <= MAX_FRAGMENTS and _within(self._held.get(name, ()), leases)

    def _free(self, also: str | None = None) -> Ranges:
        """What is to do and nobody's, counting that of the peer `also` as nobody's."""
        taken = [lease for name, held in self._held.items() if name != also for lease in held]
        if step := self._steps.open:
            # An attempt may hold the contribution of a peer that has gone since.
            for pending in (step.contributions, step.attempt.contributions if step.attempt else {}):
                for name in pending.keys() - step.unusable - {also}:
                    taken += pending[name].leases
        return without(self.position.todo, [*taken, *self._struck[-1]]) if self.position else ()

    def _lend(self, name: str, free: Ranges, size: int) -> Ranges:
        free = without(free, self._not_for(name))
        lease = tuple((start, min(stop, start + size)) for start, stop in free[:1])
        self._held[name] = merged([*self._held.get(name, ()), *lease])
        return lease

    def _revoke(self, member: MemberRecord) -> None:
        self._held.pop(member.name, None)
        self._out.send(member.channel_id, m.Revoked())

    def _not_for(self, name: str) -> Ranges:
        """What the peer has struck and another has yet to try. The peer may be what is faulty."""
        own = everywhere = self._failed.get(name, ())
        for other, failed in self._failed.items() if own else ():
            if self._roster.members[other].state != "away":
                everywhere = common(everywhere, failed)
        return without(own, everywhere)

    def _strike(self, name: str, leases: Ranges) -> None:
        self._failed[name] = merged([*self._failed.get(name, ()), *leases])
        for times in range(MAX_STRIKES):
            again = common(leases, self._struck[times])
            self._struck[times] = merged([*self._struck[times], *leases])
            leases = again

    def _report(self, dropped: Ranges, position: DataPosition) -> None:
        text = (
            f"epoch {position.epoch + 1} drops {count(dropped)} samples, whose batch was "
            f"non-finite {MAX_STRIKES} times"
        )
        self._out.log(WARNING, text)
        for channel_id in self._roster.by_channel:
            self._out.send(channel_id, m.Notice(text, warning=True))


def _within(ranges: Ranges, leases: Ranges) -> bool:
    """Whether `leases` lie in `ranges`, and name no place twice."""
    return count(common(ranges, leases)) == count(leases)
