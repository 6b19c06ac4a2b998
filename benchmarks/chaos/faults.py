"""The faults, drawn from a seed, and the time that the group takes to recover from each."""

import asyncio
import math
import random
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.chaos.audit import audit
from benchmarks.chaos.cluster import HEARTBEAT_TIMEOUT, PEERS, Cluster, Injury
from benchmarks.chaos.trainee import gradient_bytes
from benchmarks.figures import Figure, milliseconds, size

FAULTS = 600
_HIDDEN = {"inline": 64, "streamed": 2048}

KILL, FREEZE, RESET, SILENCE = "peer killed", "peer frozen", "link reset", "link silent"
RESTART, WIPE = "coordinator killed", "coordinator killed and its directory removed"
_SHARES = {KILL: 25, FREEZE: 20, RESET: 15, SILENCE: 15, RESTART: 18, WIPE: 7}


class Fault(NamedTuple):
    kind: str
    victim: str | None
    """A peer, or `None` for the coordinator."""
    after: float
    """Seconds from the recovery before it."""
    lasts: float
    """How long a freeze or a silence does: some end before they are noticed."""


def chaos(faults: int = FAULTS, seed: int = 0, logs: Path | None = None) -> Iterator[Figure]:
    rng = random.Random(seed)
    for way, hidden in _HIDDEN.items():
        plan = [_draw(rng) for _ in range(math.ceil(faults / len(_HIDDEN)))]
        with tempfile.TemporaryDirectory() as folder:
            log = (logs or Path(folder)) / f"{way}.log"
            log.parent.mkdir(parents=True, exist_ok=True)
            log.write_text("")
            cluster, began = Cluster(hidden, Path(folder, "state"), log), time.monotonic()
            recoveries = asyncio.run(_carry_out(cluster, plan))
        work, seconds = f"chaos, {way}", time.monotonic() - began
        yield Figure(work, f"{size(gradient_bytes(hidden))}, {len(plan)} faults in {seconds:.0f} s")
        yield from audit(work, cluster.reports, cluster.injuries)
        for kind in _SHARES:
            times = [t for fault, t in zip(plan, recoveries, strict=True) if fault.kind == kind]
            absences = [i.back - i.mended for i in cluster.injuries if i.kind == kind]
            if times:
                back = f"; it is back in {_spread(absences)}" if absences else ""
                yield Figure(f"{work}, {kind}, {len(times)}x", f"recovery {_spread(times)}{back}")


def _draw(rng: random.Random) -> Fault:
    [kind] = rng.choices(list(_SHARES), list(_SHARES.values()))
    victim = None if kind in (RESTART, WIPE) else rng.choice(PEERS)
    return Fault(kind, victim, rng.uniform(0, 0.1), rng.uniform(0.5, 2) * HEARTBEAT_TIMEOUT)


async def _carry_out(cluster: Cluster, plan: list[Fault]) -> list[float]:
    async with cluster.running():
        await cluster.until(partial(_reached, cluster, set(PEERS), 10), "the first steps")
        recoveries = [await _recovery(cluster, fault) for fault in plan]
        await cluster.until(lambda: not cluster.hurt, "the last victims to come back")
        await cluster.finish()
    return recoveries


async def _recovery(cluster: Cluster, fault: Fault) -> float:
    """Strike, and return the time until every survivor has a result that was all made since."""
    await asyncio.sleep(fault.after)
    await cluster.until(partial(_may_strike, cluster, fault), f"{fault} to be possible")
    survivors = {name for name in PEERS if name != fault.victim and name not in cluster.hurt}
    cluster.note(str(fault))
    struck, first = time.monotonic(), len(cluster.reports)
    step = max(report.step for report in cluster.latest.values())
    await _strike(cluster, fault, struck)
    cluster.read_reports()
    # The victim may have done its part of the next step, but not of the one after that.
    step = 2 + max([step, *(r.step for r in cluster.reports[first:] if r.ended < struck)])
    await cluster.until(partial(_reached, cluster, survivors, step), f"recovery from {fault}")
    since = [report for report in cluster.reports[first:] if report.step >= step]
    return max(min(r.ended for r in since if r.name == name) for name in survivors) - struck


def _may_strike(cluster: Cluster, fault: Fault) -> bool:
    """A peer may be struck while it or another is catching up, so long as two stay well."""
    injury = cluster.hurt.get(fault.victim or "")
    well = set(PEERS) - cluster.hurt.keys() - {fault.victim}
    return len(well) >= 2 and not (injury and injury.mended == math.inf)


def _reached(cluster: Cluster, names: set[str], step: int) -> bool:
    return all(name in cluster.latest and cluster.latest[name].step >= step for name in names)


async def _strike(cluster: Cluster, fault: Fault, now: float) -> None:
    if (name := fault.victim) is None:
        await cluster.restart_coordinator(keep_journal=fault.kind == RESTART)
        return
    injury = cluster.hurt[name] = Injury(fault.kind, name, now)
    cluster.injuries.append(injury)
    relay, send = cluster.relays[name], partial(cluster.signal, name)
    ways: dict[str, tuple[Callable[[], None], Callable[[], None], float]] = {
        KILL: (partial(cluster.kill, name), partial(cluster.start_peer, name), 0),
        FREEZE: (partial(send, signal.SIGSTOP), partial(send, signal.SIGCONT), fault.lasts),
        RESET: (relay.reset, relay.mend, 0),
        SILENCE: (relay.silence, relay.mend, fault.lasts),
    }
    hurt, undo, seconds = ways[fault.kind]

    def mend() -> None:
        injury.mended = time.monotonic()
        undo()

    hurt()
    asyncio.get_running_loop().call_later(seconds, mend)


def _spread(seconds: list[float]) -> str:
    return f"median {milliseconds(median(seconds))}, worst {milliseconds(max(seconds))}"
