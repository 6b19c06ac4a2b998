"""The coordinator under 100 MiB steps: its memory, and how fast it still answers."""

import itertools
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.figures import MIB, Figure, memory_of, milliseconds
from benchmarks.groups import Group, coordinator, gradnet_group, started
from benchmarks.network import LOOPBACK
from benchmarks.worker import Work

NBYTES = 100 * MIB
_OUTBOUND = LOOPBACK.with_settings(listen="none")  # So that the coordinator sums everything.


def memory() -> Iterator[Figure]:
    limit = 100 * MIB + 4 * NBYTES
    for peers, lagging in ((2, 0), (4, 0), (8, 0), (2, 4)):
        with (
            coordinator(LOOPBACK) as daemon,
            gradnet_group(daemon.url, [_OUTBOUND] * peers, Work(NBYTES)) as group,
        ):
            group.run(10)
            if lagging:
                _run_with_laggards(daemon.url, group, lagging)
            peak = memory_of(daemon.process.popen.pid, "VmHWM")
        work = f"coordinator's peak memory, 100 MiB, {peers} peers"
        work += f" and {lagging} that lag" if lagging else ""
        yield Figure(work, f"{peak / MIB:.0f} MiB", f"at most {limit // MIB} MiB", peak <= limit)


def _run_with_laggards(url: str, group: Group, count: int) -> None:
    """The laggards run briefly and in turn, so that each stalls in the download of another step."""
    with (
        started([LOOPBACK] * count, lambda _: ["benchmarks.laggard", url]) as (laggards,),
        ThreadPoolExecutor(1) as pool,
    ):
        for laggard in laggards:
            laggard.popen.send_signal(signal.SIGSTOP)
        steps, turns = pool.submit(group.run, 24), itertools.cycle(laggards)
        while not steps.done():
            laggard = next(turns)
            for number, seconds in ((signal.SIGCONT, 0.04), (signal.SIGSTOP, 0.4)):
                laggard.popen.send_signal(number)
                time.sleep(seconds)
        steps.result()
        assert all(laggard.popen.poll() is None for laggard in laggards), "a lagging peer failed"


def health() -> Iterator[Figure]:
    waits = []
    with (
        coordinator(LOOPBACK) as daemon,
        gradnet_group(daemon.url, [_OUTBOUND] * 4, Work(NBYTES)) as group,
        ThreadPoolExecutor(1) as pool,
    ):
        steps = pool.submit(group.run, 25)
        while not steps.done():
            began = time.monotonic()
            daemon.get("/healthz")
            waits.append(time.monotonic() - began)
            time.sleep(0.01)
        steps.result()
    slow = float(np.percentile(waits, 99))
    measured = f"99% of {len(waits)} within {milliseconds(slow)}, worst {milliseconds(max(waits))}"
    yield Figure("/healthz during 100 MiB steps", measured, "99% under 100 ms", slow < 0.1)
