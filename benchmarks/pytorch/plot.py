"""Draw the curves that `benchmarks.pytorch.diloco --out` has saved."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.pytorch.diloco import MORE_LOSS, Curve, Point
from benchmarks.pytorch.team import PEER_RATE, Method

COLOURS = ("#222222", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9")
"""Told apart also by the colour-blind."""


def plot(done: Sequence[Curve]) -> Figure:
    figure = Figure(figsize=(9, 3.9), layout="constrained")
    by_bytes, by_time = panels = figure.subplots(1, 2, sharey=True)
    for curve, colour in zip(done, COLOURS, strict=False):
        _, losses, sent, seconds = zip(*curve.points, strict=True)
        style = {"color": colour, "marker": "o", "markevery": [-1], "markersize": 4}
        label = f"{curve.label}: {losses[-1]:.3f}"
        by_bytes.plot([nbytes / 1e6 for nbytes in sent], losses, label=label, **style)
        by_time.plot(seconds, losses, **style)
    best = done[0].points[-1].loss
    for panel in panels:
        label = f"within {MORE_LOSS:.0%} of {best:.3f}"
        panel.axhspan(best, best * (1 + MORE_LOSS), color="0.87", zorder=0, label=label)
        panel.grid(color="0.93")
        panel.spines[["top", "right"]].set_visible(False)
    by_bytes.set(xscale="log", xlabel="MB sent by all peers", ylim=(0.97 * best, 1.6 * best))
    by_bytes.set_ylabel("held-out loss (nats per character)")
    by_bytes.xaxis.set_major_formatter("{x:,.0f}")
    by_time.set(xlabel=f"seconds, on {PEER_RATE} Mbit/s links", xlim=(0, None))
    by_time.legend(*by_bytes.get_legend_handles_labels(), frameon=False, fontsize=9)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("curves", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    saved = json.loads(arguments.curves.read_text())
    curves = [Curve(Method(*method), [Point(*p) for p in points]) for method, points in saved]
    plot(curves).savefig(arguments.image, dpi=100)


if __name__ == "__main__":
    main()
