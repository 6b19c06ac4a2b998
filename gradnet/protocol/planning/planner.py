"""Has the paths and links probed, plans each attempt, and keeps a plan for as long as it holds."""

import math
from dataclasses import dataclass, field
from logging import INFO, WARNING
from statistics import median_high

from gradnet.protocol.actions import Outbox
from gradnet.protocol.fields import Share
from gradnet.protocol.messages import INLINE_BYTES
from gradnet.protocol.planning.candidates import (
    LARGE_GRADIENT_BYTES,
    LinkGroup,
    candidates,
    link_groups,
)
from gradnet.protocol.planning.division import ALIKE, Division, Network, star_of
from gradnet.protocol.planning.probing import BUDGET_SECONDS, ECHO_SECONDS, LinkProber
from gradnet.protocol.planning.routes import NodeRecord, Routes
from gradnet.protocol.planning.windows import Windows
from gradnet.settings.models import CoordinatorConfig, distrusts_peers
from gradnet.tensors.framing import Framing

_SLOW_SECONDS = 0.5  # After so slow an attempt, links are measured even without other reducers.
_WORTH_TELLING = 1.5
_MAX_PROBED_ON_JOINING = 16  # In a larger group, paths are tried only once a step needs them.
_MAX_DIVISIONS = 8
_REVIEW_SECONDS = 60.0  # So often it is checked whether a measurement has expired.


@dataclass(slots=True)
class _Survey:
    """What the probes have found out for these contributors, and the plans that follow from it."""

    peers: list[NodeRecord]
    changes: int
    """The `Routes.changes` at which it was made."""
    until: float
    """When a path or a link is due to be probed again."""
    network: Network | None
    """`None` if no node but the coordinator can reduce."""
    divisions: dict[tuple[Framing, bool, float], Division] = field(default_factory=dict)


class Planner:
    def __init__(self, config: CoordinatorConfig, routes: Routes, out: Outbox) -> None:
        self.routes = routes
        self.prober = LinkProber(routes, out, config.heartbeat_timeout)
        self.last: tuple[list[NodeRecord], Division] | None = None
        """The last plan, and its contributors."""
        self.bottleneck: str | None = None
        """The warning, while the coordinator's link is what slows the steps."""
        self._peers_reduce = not distrusts_peers(config)
        self._out = out
        self._survey: _Survey | None = None
        self._held_since: float | None = None  # Since then the step has waited for probes.
        self._next_turn: float | None = None  # To measure, unless the step is held already.
        self._was_slow = False
        self._large = False  # Some gradient of the run has had `LARGE_GRADIENT_BYTES`.
        self._windows = Windows()
        routes.on_join = self._probe_ahead

    def plan(
        self, peers: list[NodeRecord], framing: Framing, collected: bool, star: bool, now: float
    ) -> tuple[Share, ...] | None:
        """The shares, in order, or `None` if the step must wait for probes.

        A `collected` result goes to the coordinator too. In a `star` the coordinator reduces alone.
        An unchanged plan is the same object as before, and costs one look at each peer.
        """
        if framing.layout.nbytes >= LARGE_GRADIENT_BYTES and not self._large:
            self._large, self._survey = True, None
        if star or len(peers) < 2 or framing.layout.nbytes <= INLINE_BYTES:
            division = star_of(self.routes.coordinator, framing)
        elif survey := self._surveyed(peers, now):
            division = self._divided(survey, framing, collected)
        else:
            return None
        if self.last and self.last[1] is not division and self.last[1].shares == division.shares:
            division = division._replace(shares=self.last[1].shares)
        if self._held_since is not None and self._next_turn is not None:
            self._next_turn = self._turn_to_measure(now)
        self.last, self._held_since = (peers, division), None
        self._windows.expect(division.expected)
        return division.shares

    def finished(self, seconds: float) -> None:
        """The attempt that was planned last has committed, after so long."""
        if seconds >= _SLOW_SECONDS and not self._was_slow:
            self._was_slow, self._survey = True, None
        self._windows.finished(seconds)
        ours = self.last[1].coordinators_seconds if self.last else 0.0
        ideal = self.last[1].ideal_seconds if self.last else 0.0
        if not ours or ours < _WORTH_TELLING * ideal:
            self.bottleneck = None
        elif not self.bottleneck and ours / ALIKE <= seconds <= _WORTH_TELLING * ours:
            megabits = 8e-6 * (self.prober.rate_of(self.routes.coordinator) or 0)
            ports = "Give the peers a port that the others can reach (listen=, --listen), or run"
            self.bottleneck = (
                f"the coordinator's link ({megabits:.0f} Mbit/s) is the bottleneck: a transfer "
                f"takes {seconds:.2g} s, and the peers' links would allow {ideal:.2g} s. "
                f"{ports if self._peers_reduce else 'Run'} gradnet reducer on spare machines"
            )
            self._out.log(WARNING, self.bottleneck)

    def forget(self) -> None:
        """The run has ended."""
        self.last = self.bottleneck = self._held_since = self._survey = self._next_turn = None
        self._was_slow = self._large = False

    def candidates(self, peers: list[NodeRecord]) -> list[NodeRecord]:
        """The listeners that may reduce for `peers`."""
        return candidates(self.routes, peers, self._peers_reduce, self._large)

    def _probe_ahead(self) -> None:
        """Try the paths to the peers that listen by default, before any step waits for them.

        A port that someone has chosen may lie behind a mapping that is set up only afterwards.
        """
        nodes = self.routes.by_channel.values()
        if len(nodes) <= _MAX_PROBED_ON_JOINING:
            peers = [node for node in nodes if node.role == "peer"]
            reducers = self.candidates(peers) if len(peers) > 1 else []
            if reducers := [node for node in reducers if node.contact.automatic]:
                self.prober.check_paths(peers, [self.routes.coordinator, *reducers], -math.inf)

    def _surveyed(self, peers: list[NodeRecord], now: float) -> _Survey | None:
        """The last survey if it still holds, else a new one, or `None` while probes are awaited."""
        if self._windows.doubts_the_rates(now):
            self._windows.pause_doubts(now)
            self._out.log(INFO, "steps take longer than the links' rates explain; measuring again")
            self.prober.doubt_all(now)
        self.prober.settle(now)
        last = self._survey
        if last and (last.changes, last.peers) == (self.routes.changes, peers) and now < last.until:
            return last
        self._survey = self._new_survey(peers, now)
        return self._survey

    def _new_survey(self, peers: list[NodeRecord], now: float) -> _Survey | None:
        routes, coordinator, reducers = self.routes, self.routes.coordinator, self.candidates(peers)
        uses_links = any(peer.link_id != coordinator.link_id for peer in peers)
        if not (reducers or (self._was_slow and uses_links)):
            return _Survey([*peers], routes.changes, math.inf, None)
        if self._hold_for_probes(now):
            return None
        if self._has_time(now):  # Else a reducer that keeps coming back holds the step for ever.
            self.prober.check_paths(peers, [coordinator, *reducers], now)
        if self._hold_for_probes(now):
            return None
        usable = [node for node in reducers if routes.usable(node, peers, now)]
        groups = link_groups(peers, coordinator, usable)
        by_default = bool(reducers) and all(node.contact.automatic for node in reducers)
        all_measured = False
        if by_default and now < (turn := self._turn_to_measure(now)):
            until = turn
        elif not self._has_time(now):
            until = now
        elif (len(groups) > 1 or self._was_slow) and self._measure(peers, groups, now):
            self._hold_for_probes(now)
            return None
        else:
            all_measured, until = True, now + _REVIEW_SECONDS
        until = min(until, routes.next_try(peers, [coordinator, *reducers], now))
        network = Network(peers, groups, coordinator, self.prober, all_measured)
        return _Survey([*peers], routes.changes, until, network)

    def _divided(self, survey: _Survey, framing: Framing, collected: bool) -> Division:
        divisions, key = survey.divisions, (framing, collected, self._windows.slack)
        if key not in divisions:
            if len(divisions) == _MAX_DIVISIONS:
                del divisions[next(iter(divisions))]
            network, coordinator = survey.network, self.routes.coordinator
            divisions[key] = network.divide(*key) if network else star_of(coordinator, framing)
        return divisions[key]

    def _hold_for_probes(self, now: float) -> bool:
        """Bring the probes up to date, and return whether the step has to wait for some."""
        self.prober.settle(now)
        if (held := bool(self.prober.awaited)) and self._held_since is None:
            self._held_since = now
        return held

    def _has_time(self, now: float) -> bool:
        return self._held_since is None or now - self._held_since < BUDGET_SECONDS

    def _turn_to_measure(self, now: float) -> float:
        """When the next link may be measured, in a run for which nobody has set up any reducer.

        The first attempt doesn't wait for that, and measuring never takes over half of the time.
        """
        held = 0.0 if self._held_since is None else now - self._held_since
        if self._next_turn is None:
            self._next_turn = now + ECHO_SECONDS - 2 * held
        return self._next_turn + 2 * held

    def _measure(self, peers: list[NodeRecord], groups: list[LinkGroup], now: float) -> bool:
        """Begin to measure a link whose rate the plan needs. Returns whether there was one."""
        if any(len(group.contributors) == len(peers) for group in groups):
            return False
        rates = [rate for g in groups if (rate := self.prober.rate_of(g.reducers[0]))]
        oldest_first = sorted(groups, key=lambda g: self.prober.measured_at(g.reducers[0]))
        for low in (0.0, median_high(rates or [0.0]) / math.sqrt(ALIKE)):
            for group in oldest_first:
                node, here = group.reducers[0], set(group.contributors)
                diallers = [peer for peer in peers if peer not in here]
                if self.prober.measure(node, diallers, node, low, now):
                    return True
        if any(group.contributors for group in groups):
            return False
        sample = next((peer for peer in peers if self.prober.rate_of(peer)), peers[0])
        widest = max((g.reducers[0] for g in groups), key=lambda n: self.prober.rate_of(n) or 0)
        return self.prober.measure(sample, [sample], widest, 0.0, now)
