"""The time to the lowest held-out loss that DDP reaches, on equal 100 Mbit/s links.

All have the same network, initial weights, batches and optimizer. The settings of DDP and gradnet
were chosen on another seed, which holds out other digits. Those of PowerSGD are not tuned.
"""

from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.network import NoNamespacesError, shaped_hosts
from benchmarks.pytorch.team import PEER_RATE, PEERS
from benchmarks.training.runs import Job, Point, team, without_digits

DDP = Job("dense", batch=32, steps=240, optimizer="sgd", lr=0.3, examine_every=8, system="ddp")
JOBS = {
    "gradnet": DDP._replace(
        system="gradnet",
        steps=512,
        lr=0.1,
        examine_every=32,
        compression="int8",
        diloco=(32, 1.0, 0.5),
    ),
    "DDP with PowerSGD": DDP._replace(compression="powersgd:4", steps=320, lr=0.2),
    "DDP with fp16": DDP._replace(compression="fp16"),
    "DDP": DDP,
}
TARGET = 20
_TITLE = f"time to DDP's loss, {PEER_RATE} Mbit/s"


def race() -> Iterator[Figure]:
    if figure := without_digits(_TITLE):
        yield figure
        return
    try:
        with shaped_hosts([PEER_RATE] * (1 + PEERS)) as (hub, *hosts), team(hub, hosts) as peers:
            curves = {name: peers.train(job) for name, job in JOBS.items()}
    except NoNamespacesError as error:
        yield Figure(_TITLE, str(error))
        return
    goal = _best(curves["DDP"])
    for name, curve in reversed(curves.items()):
        reached = next((point for point in curve if point.loss <= goal.loss), None)
        point = reached or _best(curve)
        speed = goal.seconds / point.seconds
        measured = (
            f"loss {point.loss:.4f} ({point.accuracy:.1f}% right) at step {point.step}, after "
            f"{point.seconds:.1f} s: " + (f"{speed:.1f}x DDP's speed" if reached else "not reached")
        )
        figure, met = Figure(f"{_TITLE}, {name}", measured), bool(reached) and speed >= TARGET
        yield figure.judged(f"at least {TARGET}x", met) if name == "gradnet" else figure


def _best(curve: list[Point]) -> Point:
    return min(curve, key=lambda point: point.loss)
