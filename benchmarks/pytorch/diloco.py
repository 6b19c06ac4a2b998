"""Held-out loss for bytes and time: averaging at every step against DiLoCo, at equal samples.

It wants a GPU: on a few CPU cores it takes many hours.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import Figure, report
from benchmarks.groups import coordinator
from benchmarks.network import Host, NoNamespacesError, shaped_hosts
from benchmarks.pytorch import text
from benchmarks.pytorch.team import PEERS, RATES, Method, Recipe, examine, team

RECIPE = Recipe(width=64, layers=4, batch=128, steps=3000, lr=0.064, device="cuda")
"""The learning rate is the best of those tried for averaging at every step."""
OUTER = (0.7, 0.7)
METHODS = (
    Method("gradnet"),
    Method("diloco", 50, OUTER),
    Method("diloco", 50, (0.7, 0.9)),
    Method("diloco", 100, OUTER),
)
"""The first is the baseline."""
FEWER_BYTES = 50
MORE_LOSS = 0.03
_EVALUATE_EVERY = 100


class Point(NamedTuple):
    step: int
    loss: float
    sent: int
    seconds: float


class Curve(NamedTuple):
    method: Method
    points: list[Point]

    @property
    def label(self) -> str:
        if self.method.system != "diloco":
            return "averaging at every step"
        outer = "outer {:g}, {:g}".format(*self.method.outer) if self.method.outer else "defaults"
        return f"DiLoCo, H = {self.method.local_steps}, {outer}"


def diloco(
    recipe: Recipe = RECIPE, methods: Sequence[Method] = METHODS, out: Path | None = None
) -> Iterator[Figure]:
    """Each finished run is added to the file `out`, for `benchmarks.pytorch.plot`."""
    done: list[Curve] = []
    try:
        with shaped_hosts(RATES) as (hub, *hosts), tempfile.TemporaryDirectory() as folder:
            path, documents = Path(folder, "text.npz"), text.docstrings()
            training, held_out = (f"{length / 1e6:.1f} MB" for length in text.save(documents, path))
            yield Figure("text", f"{len(documents)} documents, {training} and {held_out} held out")
            for method in methods:
                done.append(train(method, recipe, path, hub, hosts))
                if out:
                    out.write_text(json.dumps(done))
                yield _figure(done[-1], done[0])
    except NoNamespacesError as error:
        yield Figure("DiLoCo", str(error))
    else:
        yield verdict(done)


def train(method: Method, recipe: Recipe, path: Path, hub: Host, hosts: Sequence[Host]) -> Curve:
    """Evaluating the model isn't timed, and happens only at the end of a round."""
    stride, seconds, points = math.lcm(_EVALUATE_EVERY, method.local_steps), 0.0, []
    assert recipe.steps % stride == 0, "the run must end with a round"
    # So that every byte passes through the coordinator, which counts them.
    hosts = [host.with_settings(listen="none") for host in hosts]
    with (
        coordinator(hub, f"--start-peers={PEERS}") as daemon,
        team(method, recipe, path, daemon.url, hosts) as group,
    ):
        for step in range(stride, recipe.steps + 1, stride):
            start = time.monotonic()
            seconds += max(ends[-1] for ends in group.run(stride)) - start
            (stats,) = daemon.ask("/stats")
            assert not stats["failed_steps"], "a peer was left out of a step, so the samples differ"
            points.append(Point(step, examine(group).loss, stats["bytes_received"], seconds))
    return Curve(method, points)


def verdict(done: Sequence[Curve]) -> Figure:
    baseline, *others = done
    close = [curve for curve in others if _against(curve, baseline)[0] <= MORE_LOSS]
    work = f"fewest bytes within {MORE_LOSS:.0%} of the loss"
    target = f"at least {FEWER_BYTES}x fewer"
    if not close:
        return Figure(work, "no run is that close", target, False)
    best = min(close, key=lambda curve: curve.points[-1].sent)
    fewer = _against(best, baseline)[1]
    return Figure(work, f"{fewer:.0f}x fewer, by {best.label}", target, fewer >= FEWER_BYTES)


def _against(curve: Curve, baseline: Curve) -> tuple[float, float]:
    """By what share the final loss is higher, and how many times fewer the bytes are."""
    end, base = curve.points[-1], baseline.points[-1]
    return end.loss / base.loss - 1, base.sent / end.sent


def _figure(curve: Curve, baseline: Curve) -> Figure:
    end = curve.points[-1]
    measured = f"loss {end.loss:.4f}, {end.sent / 1e6:.0f} MB, {end.seconds:.0f} s"
    if curve is not baseline:
        measured += ": {:+.1%} loss, {:.0f}x fewer bytes".format(*_against(curve, baseline))
    return Figure(curve.label, measured)


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--device", default=RECIPE.device, help="where all the peers compute")
    parser.add_argument("--out", type=Path, help="a JSON file for the curves")
    arguments = parser.parse_args()
    return report(diloco(RECIPE._replace(device=arguments.device), out=arguments.out))


if __name__ == "__main__":
    sys.exit(main())
