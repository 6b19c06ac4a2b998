"""How a step's time grows with the number of peers on one coordinator.

Run as a module, this is one process of many peers, and takes orders as `worker.py` does.
"""

import asyncio
import contextlib
import json
import sys
import time
from collections.abc import Iterator

import numpy as np

import gradnet
from benchmarks.figures import KIB, Figure, milliseconds, size
from benchmarks.groups import Turns, coordinator, workers
from benchmarks.network import LOOPBACK
from benchmarks.scripted_crowd import coordinator_cpu
from benchmarks.worker import Work

FEW, MANY = 32, 256
NBYTES = 64 * KIB
PROCESSES = 2
ROUNDS = 5
LIMIT = 10


def crowd() -> Iterator[Figure]:
    yield from coordinator_cpu()
    # One group at a time, or the heartbeats of the many would slow the few.
    turns = Turns.of([(_step_seconds(FEW), _step_seconds(MANY)) for _ in range(ROUNDS)])
    measured = (
        f"{milliseconds(turns.second)}, {FEW} peers {milliseconds(turns.first)}: "
        f"{turns.ratio:.1f}x the time {turns.spread}"
    )
    work = f"{MANY} peers in {PROCESSES} processes, {size(NBYTES)}"
    yield Figure(work, measured, f"at most {LIMIT}x", turns.ratio <= LIMIT)


def _step_seconds(peers: int) -> float:
    with (
        coordinator(LOOPBACK) as daemon,
        workers(__name__, str(peers), daemon.url, [LOOPBACK] * PROCESSES, Work(NBYTES)) as group,
    ):
        group.run(4)
        return group.step_seconds(20 * MANY // peers)


async def _take_steps(peer: gradnet.AsyncPeer, rank: int, count: int, steps: range) -> list[float]:
    pattern = np.arange(NBYTES // 4, dtype=np.float32) / NBYTES
    gradient, ends = pattern + rank, []
    for step in steps:
        gradient[0] = step + rank
        result = await peer.aggregate(gradient)
        ends.append(time.monotonic())
        assert len(result.contributors) == count
        assert abs(result.gradients.item(0) - step - (count - 1) / 2) < 0.01, "the result is stale"
    mean = (await peer.aggregate(gradient)).gradients  # Untimed, as in `worker.py`.
    assert np.abs(mean - pattern - (count - 1) / 2)[1:].max() < 0.001, "the result is wrong"
    return ends


async def _serve(url: str, ranks: range, count: int) -> None:
    async with contextlib.AsyncExitStack() as stack:
        peers = {
            rank: await stack.enter_async_context(gradnet.connect_async(url, name=f"worker-{rank}"))
            for rank in ranks
        }
        print(json.dumps("ready"), flush=True)
        steps = range(0)
        while line := await asyncio.to_thread(sys.stdin.readline):
            steps = range(steps.stop, steps.stop + json.loads(line))
            ends = await asyncio.gather(
                *(_take_steps(peer, rank, count, steps) for rank, peer in peers.items())
            )
            print(json.dumps([max(times) for times in zip(*ends, strict=True)]), flush=True)


def main() -> None:
    count, url, process, processes, _ = json.loads(sys.argv[1])
    asyncio.run(_serve(url, range(process, int(count), processes), int(count)))


if __name__ == "__main__":
    main()
