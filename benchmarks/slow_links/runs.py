"""Runs jobs on four workers, and keeps what came of them."""

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.groups import Process, coordinator, gloo_store, started
from benchmarks.network import shaped_hosts
from benchmarks.pytorch.team import PEERS
from benchmarks.slow_links.jobs import Entrant, Job, Outcome

_WORKER = "benchmarks.slow_links.worker"
_IMPORTS = (_WORKER, "torch._dynamo")  # The first optimizer imports the second.
_STATS = ("bytes_received", "compute_share", "tuning")


class Link(NamedTuple):
    """Of each peer, and of the coordinator or the lighthouse."""

    megabits: int
    round_trip: float = 0.04

    def __str__(self) -> str:
        return f"{self.megabits} Mbit/s"


UNHINDERED = Link(10_000, 0)


class Runs:
    """A job that is in the file `kept` isn't run again, so that a long benchmark can go on."""

    def __init__(self, text: Path, kept: Path) -> None:
        self._text, self._kept = text, kept
        self._done = json.loads(kept.read_text()) if kept.exists() else {}

    def run(self, job: Job, link: Link) -> tuple[Outcome, dict[str, Any]]:
        """The first worker's outcome, and for gradnet some of the coordinator's stats."""
        if (key := json.dumps([job, link])) not in self._done:
            self._done[key] = self._run(job, link)
            self._kept.write_text(json.dumps(self._done, indent=0))
        outcome, stats = self._done[key]
        return Outcome(*outcome), stats

    def learn(self, entrant: Entrant, steps: int, seed: int) -> Outcome:
        """With real gradients. No system's result depends on the links, so they are fast."""
        return self.run(Job(entrant, steps, seed), UNHINDERED)[0]

    def _run(self, job: Job, link: Link) -> tuple[Outcome, dict[str, Any]]:
        with contextlib.ExitStack() as stack:
            hub, *hosts = stack.enter_context(shaped_hosts([link.megabits] * (1 + PEERS), link[1]))
            daemon, rendezvous = None, stack.enter_context(gloo_store())
            if job.entrant.system == "torchft":
                lighthouse = Process(hub, "benchmarks.slow_links.systems", hub.address)
                rendezvous = stack.enter_context(lighthouse).line().strip()
            elif job.entrant.system in ("gradnet", "diloco"):
                flags = f"--start-peers={PEERS}", f"--compression={job.entrant.compression}"
                daemon = stack.enter_context(coordinator(hub, *flags))
                rendezvous = daemon.url
            if link == UNHINDERED:  # So that the coordinator counts every byte.
                hosts = [host.with_settings(listen="none") for host in hosts]

            def words(rank: int) -> list[str]:
                place = rank, hosts[rank].address, rendezvous
                return [_WORKER, json.dumps([job, place, str(self._text)])]

            group = stack.enter_context(started(hosts, words, _IMPORTS))
            group.ask("train")
            stats = daemon.ask("/stats")[0] if daemon else {}
            assert not stats.get("failed_steps"), "a peer was left out of a step"
            outcome = Outcome(*group.ask("leave")[0])
        return outcome, {key: stats[key] for key in _STATS if stats}
