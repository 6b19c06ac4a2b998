"""For whom and why a run waits. No wait is silent: a long one is announced to every member."""

from collections.abc import Iterable
from logging import INFO, WARNING
from typing import Literal

from gradnet.errors.wording import duration, first_few
from gradnet.protocol.actions import Outbox
from gradnet.protocol.coordinator.members import MemberRecord
from gradnet.protocol.coordinator.runs import Run
from gradnet.protocol.coordinator.step import Standing
from gradnet.protocol.fields import EventKind
from gradnet.protocol.messages import Notice
from gradnet.settings.timing import FIRST_NOTICE_SECONDS

_WORRYING = 8.0


def state_of(run: Run) -> Literal["idle", "starting", "running", "paused"]:
    if not run.members:
        return "idle"
    if not run.started:
        return "starting"
    return "paused" if len(run.members) < run.config.min_peers else "running"


def wait_of(run: Run, now: float) -> tuple[list[str], str] | None:
    """The nodes for which the next step waits, and the reason in words."""
    step, members = run.steps.open, len(run.members)
    if run.waiting_since is None or not members:
        return None
    attempt = step.attempt if step else None
    peers: Iterable[str] = ()
    if not run.started:
        reason = f"waiting for peers to join: {members} of start_peers={run.start_peers}"
    elif run.grace.recovering and not attempt:
        peers = run.grace.names
        reason = f"waiting for {_listed(peers) or 'its peers'} to find the coordinator again"
    elif not step:
        return None
    elif members < run.config.min_peers:
        reason = f"paused until peers join: {members} of min_peers={run.config.min_peers}"
    elif attempt and attempt.reduced and step.needed:
        peers = step.needed
        reason = f"waiting for {_listed(peers)} to download the result"
    elif attempt and attempt.reduced:
        peers = [attempt.remote[node].name for node in attempt.uncollected]
        reason = f"waiting for {_listed(peers)} to send the coordinator their share of the result"
    elif attempt and (peers := step.needed or step.having(Standing.UPLOADING)):
        reason = f"waiting for {_listed(peers)} to upload"
    elif attempt:
        peers = [node.name for node in attempt.summing.values()]
        reason = f"waiting for the uploads to {_listed(peers)}"
    elif peers := step.having(Standing.AWAITED):
        reason = f"waiting for {_listed(peers)} to hand in"
        if target := run.config.target_weight:
            reason += f": {run.target_weight.total:g} of target_weight={target:g}"
    elif peers := run.probing:
        reason = f"waiting for {_listed(peers)} to try the links to the reducers"
    elif peers := run.held_by:
        reason = f"waiting for {_listed(peers)} to catch up, who can't while steps go on"
    else:
        peers = run.members.by_name.keys() - step.contributions.keys()
        reason = f"waiting for {_listed(peers)} to catch up: min_peers={run.config.min_peers}"
    if member := silent_member(run, now):  # Else a reducer that waits for it would get the blame.
        reason += f"; {member.name} has been silent for {duration(now - member.heard_at)}"
    return sorted(set(peers)), reason


def silent_member(run: Run, now: float) -> MemberRecord | None:
    """Of the members that the open step needs, the longest silent, if that is worth telling."""
    if not (step := run.steps.open):
        return None
    names = step.attempt.contributions if step.attempt else step.having(Standing.AWAITED)
    needed = filter(None, map(run.members.by_name.get, names))
    member = min(needed, key=lambda member: (member.heard_at, member.name), default=None)
    return member if member and now - member.heard_at > run.config.heartbeat_timeout / 2 else None


class Announcer:
    """Tells the log and the members of pauses and long waits."""

    def __init__(self, out: Outbox) -> None:
        self._out = out
        self._paused = False
        self._announced: tuple[float | None, float] = (None, 0.0)  # A wait's start, and its age.

    def announce_pause(self, run: Run) -> None:
        if not self._paused and len(run.members.by_name) >= run.config.min_peers:
            return  # The usual case. This is called after every event.
        state = state_of(run)
        if self._paused != (state == "paused") and not run.grace.recovering:
            self._paused = not self._paused
            count = f"{len(run.members)} of min_peers={run.config.min_peers}"
            if state == "paused":
                self._tell(run, WARNING, f"the run is paused until peers join: {count}", "paused")
            elif state == "running":
                self._tell(run, INFO, f"the run resumes: {count}", "resumed")

    def announce_wait(self, run: Run, now: float) -> None:
        if (since := run.waiting_since) is None:
            return
        age, last = now - since, self._announced[1] if self._announced[0] == since else 0.0
        if age >= max(FIRST_NOTICE_SECONDS, min(2 * last, last + 60)) and (
            wait := wait_of(run, now)
        ):
            self._announced = (since, age)
            moving = run.steps.open and run.steps.open.attempt
            text = f"step {run.steps.history.latest + 1}, after {age:.0f} s: {wait[1]}"
            self._tell(run, WARNING if age >= _WORRYING and not moving else INFO, text)

    def pass_over_wait(self, run: Run, now: float) -> None:
        """Don't announce the wait so far: the coordinator itself has caused it."""
        if (since := run.waiting_since) is not None:
            self._announced = (since, now - since)

    def _tell(self, run: Run, level: int, text: str, kind: EventKind | None = None) -> None:
        self._out.log(level, text, kind)
        for channel_id in run.members.by_channel:
            self._out.send(channel_id, Notice(text, warning=level >= WARNING))


def _listed(peers: Iterable[str]) -> str:
    return first_few(sorted(peers))
