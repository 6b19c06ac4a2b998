"""Draws the race: held-out loss against time."""

from matplotlib.figure import Figure

from benchmarks.slow_links.race import LINKS, finishes
from benchmarks.slow_links.runs import Runs

COLOURS = ("#222222", "#e69f00", "#cc79a7", "#009e73", "#0072b2")
"""Told apart also by the colour-blind."""


def plot(runs: Runs) -> Figure:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    panels = figure.subplots(1, len(LINKS), sharey=True)
    for link, panel in zip(LINKS, panels, strict=True):
        done = finishes(runs, link)
        for (name, finish), colour in zip(done.items(), COLOURS, strict=True):
            steps, losses = zip(*finish.curve, strict=True)
            seconds = [finish.pace.seconds(step) for step in steps]
            panel.plot(seconds, losses, "o-", color=colour, markevery=[-1], ms=4, label=name)
        goal = done["DDP"].curve[-1][1]
        panel.axhline(goal, color="0.6", linestyle=":", zorder=0, label="DDP's final loss")
        panel.set(xscale="log", xlabel="seconds", ylim=(0.97 * goal, 1.4 * goal))
        panel.set_title(f"{link}, {1e3 * link.round_trip:.0f} ms round trip", fontsize=10)
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.grid(color="0.93")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("held-out loss (nats per character)")
    entries = panels[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure
