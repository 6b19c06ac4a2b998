"""The faults, drawn from a seed, and the time that the group takes to recover from each."""

import asyncio
import math
import random
import signal
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.chaos.audit import audit
from benchmarks.chaos.cluster import (
    HEARTBEAT_TIMEOUT,
    LISTENERS,
    PEERS,
    SPARE,
    Cluster,
    Injury,
    Setup,
)
from benchmarks.chaos.trainee import gradient_bytes
from benchmarks.figures import Figure, milliseconds, size

FAULTS = 300
RUNS = {
    "inline": Setup(64),
    "streamed": Setup(2048),
    "sharded": Setup(2048, sharded=True),
    # The audit reads sample counts from the gradient, and they survive this codec's rounding.
    "compressed": Setup(2048, sharded=True, compression="bf16"),
}

KILL, FREEZE, RESET, SILENCE = "peer killed", "peer frozen", "link reset", "link silent"
RESTART, WIPE = "coordinator killed", "coordinator killed and its directory removed"
_SHARES = {KILL: 25, FREEZE: 20, RESET: 15, SILENCE: 15, RESTART: 18, WIPE: 7}

SPARE_KILL, SPARE_FREEZE = "dedicated reducer killed", "dedicated reducer frozen"
PATH_RESET, PATH_SILENCE = "paths to a reducer reset", "paths to a reducer silent"
_SHARDED_SHARES = _SHARES | {SPARE_KILL: 15, SPARE_FREEZE: 15, PATH_RESET: 15, PATH_SILENCE: 15}
_VICTIMS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((KILL, FREEZE, RESET, SILENCE), PEERS),
    **dict.fromkeys((SPARE_KILL, SPARE_FREEZE), (SPARE,)),
    **dict.fromkeys((PATH_RESET, PATH_SILENCE), LISTENERS),
}


class Fault(NamedTuple):
    kind: str
    victim: str | None
    """A node, or `None` for the coordinator."""
    after: float
    """Seconds from the recovery before it."""
    lasts: float
    """How long a freeze or a silence does: some end before they are noticed."""

    @property
    def casualty(self) -> str | None:
        """The peer whose contribution it may cost. Trouble with a reducer's paths costs none."""
        return self.victim if self.kind in _SHARES else None


def chaos(
    faults: int = FAULTS, seed: int = 0, logs: Path | None = None, runs: Collection[str] = RUNS
) -> Iterator[Figure]:
    rng = random.Random(seed)
    for way, setup in RUNS.items():
        plan = [_draw(rng, _SHARDED_SHARES if setup.sharded else _SHARES) for _ in range(faults)]
        if way not in runs:
            continue
        with tempfile.TemporaryDirectory() as folder:
            log = (logs or Path(folder)) / f"{way}.log"
            log.parent.mkdir(parents=True, exist_ok=True)
            log.write_text("")
            cluster, began = Cluster(setup, Path(folder, "state"), log), time.monotonic()
            recoveries = asyncio.run(_carry_out(cluster, plan))
        work, seconds = f"chaos, {way}", time.monotonic() - began
        nbytes = gradient_bytes(setup.hidden)
        yield Figure(work, f"{size(nbytes)}, {len(plan)} faults in {seconds:.0f} s")
        if setup.sharded:
            direct, central = (
                sum(relay.carried for relay in relays.values())
                for relays in (cluster.fronts, cluster.relays)
            )
            bypassed = f"{direct / (direct + central):.0%}"
            yield Figure(f"{work}, bytes that bypassed the coordinator", bypassed)
        yield from audit(work, cluster.reports, cluster.injuries)
        for kind in _SHARDED_SHARES:
            times = [t for fault, t in zip(plan, recoveries, strict=True) if fault.kind == kind]
            absences = [i.back - i.mended for i in cluster.injuries if i.kind == kind]
            if times:
                back = f"; it is back in {_spread(absences)}" if absences else ""
                yield Figure(f"{work}, {kind}, {len(times)}x", f"recovery {_spread(times)}{back}")


def _draw(rng: random.Random, shares: dict[str, int]) -> Fault:
    [kind] = rng.choices(list(shares), list(shares.values()))
    victim = rng.choice(_VICTIMS[kind]) if kind in _VICTIMS else None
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
    survivors = {name for name in PEERS if name != fault.casualty and name not in cluster.hurt}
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
    if fault.victim == SPARE:
        return not cluster.spare_is_down
    injury = cluster.hurt.get(fault.casualty or "")
    well = set(PEERS) - cluster.hurt.keys() - {fault.casualty}
    return len(well) >= 2 and not (injury and injury.mended == math.inf)


def _reached(cluster: Cluster, names: set[str], step: int) -> bool:
    return all(name in cluster.latest and cluster.latest[name].step >= step for name in names)


async def _strike(cluster: Cluster, fault: Fault, now: float) -> None:
    if (name := fault.victim) is None:
        await cluster.restart_coordinator(keep_journal=fault.kind == RESTART)
        return
    injury = Injury(fault.kind, name, now)
    if fault.casualty:
        cluster.hurt[name] = injury
        cluster.injuries.append(injury)
    cluster.spare_is_down |= name == SPARE
    hurt, undo, seconds = _means(cluster, fault, name)

    def mend() -> None:
        injury.mended = time.monotonic()
        cluster.spare_is_down &= name != SPARE
        undo()

    hurt()
    asyncio.get_running_loop().call_later(seconds, mend)


def _means(
    cluster: Cluster, fault: Fault, name: str
) -> tuple[Callable[[], None], Callable[[], None], float]:
    """What does the harm, what undoes it, and the seconds between the two."""
    if fault.kind in (KILL, SPARE_KILL):
        return partial(cluster.kill, name), partial(cluster.start_node, name), 0
    if fault.kind in (FREEZE, SPARE_FREEZE):
        send = partial(cluster.signal, name)
        return partial(send, signal.SIGSTOP), partial(send, signal.SIGCONT), fault.lasts
    relay = (cluster.relays if fault.casualty else cluster.fronts)[name]
    if fault.kind in (RESET, PATH_RESET):
        return relay.reset, relay.mend, 0
    # A silent path is noticed only after twice the heartbeat timeout.
    return relay.silence, relay.mend, fault.lasts * (1 if fault.casualty else 2)


def _spread(seconds: list[float]) -> str:
    return f"median {milliseconds(median(seconds))}, worst {milliseconds(max(seconds))}"
