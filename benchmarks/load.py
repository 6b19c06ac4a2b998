"""The coordinator under 100 MiB steps: its memory, and how fast it still answers."""

import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.figures import MIB, Figure, milliseconds
from benchmarks.groups import coordinator, gradnet_group
from benchmarks.network import LOOPBACK

NBYTES = 100 * MIB


def memory() -> Iterator[Figure]:
    limit = 100 * MIB + 4 * NBYTES
    for peers in (2, 4, 8):
        with (
            coordinator(LOOPBACK) as daemon,
            gradnet_group(daemon.url, [LOOPBACK] * peers, NBYTES) as group,
        ):
            group.run(10)
            status = Path(f"/proc/{daemon.process.popen.pid}/status").read_text()
        peak = int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024
        work = f"coordinator's peak memory, 100 MiB, {peers} peers"
        yield Figure(work, f"{peak / MIB:.0f} MiB", f"at most {limit // MIB} MiB", peak <= limit)


def health() -> Iterator[Figure]:
    waits = []
    with (
        coordinator(LOOPBACK) as daemon,
        gradnet_group(daemon.url, [LOOPBACK] * 4, NBYTES) as group,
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
