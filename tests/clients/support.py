"""Where the examples are, and what they print at the end."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "pytorch"
RECIPES = Path(__file__).with_name("recipes")

HANG = 600
"""Seconds. The frameworks are slow to start on a busy machine, and a model may be downloaded."""


class Report(NamedTuple):
    step: int
    score: float
    model: str


def finish(process, status=0):
    assert process.popen.wait(HANG) == process.wait() == status, process.output
    return process


def common_report(*processes, peers):
    """The last line of `peers` peers, which must be the same for all."""
    output = "".join(finish(process).stdout for process in processes)
    lines = re.findall(r"done at step (\d+): held-out \w+ ([\d.]+).*, model (\w+)", output)
    assert len(lines) == peers, output
    assert len(set(lines)) == 1, output
    step, score, model = lines[0]
    return Report(int(step), float(score), model)


def weights_of(name, records):
    """What that peer put into each step, by step."""
    parts = {record["step"]: record["peers"].get(name, {}) for record in records}
    return {n: part["weight"] for n, part in parts.items() if part.get("status") == "aggregated"}
