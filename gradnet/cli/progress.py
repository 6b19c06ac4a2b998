"""Progress as a bar on a terminal, and as plain lines elsewhere."""

import re
import sys
import time
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

if TYPE_CHECKING:
    from gradnet.train.trainer import StepReport

_STEP_LINE = re.compile(r"step \d+, epoch ([\d.]+) of (\d+), loss ")


def step_line(report: "StepReport", done: float, epochs: int) -> str:
    return (
        f"step {report.step}, epoch {min(done, epochs):.2f} of {epochs}, loss {report.loss:.4f}, "
        f"gradient norm {report.grad_norm:.3g}, {report.duration * 1000:.1f} ms"
    )


def fraction_in(line: str) -> float | None:
    """The fraction of the training that is done, or None unless `line` is from `step_line`."""
    match = _STEP_LINE.match(line)
    return float(match[1]) / int(match[2]) if match else None


class ProgressDisplay:
    def __init__(self, console: Console, seconds_between_lines: float = 2.0) -> None:
        self._console = console
        self._interval = seconds_between_lines
        self._due = 0.0
        self._unprinted = ""
        self._bar = Progress(
            BarColumn(20, table_column=Column(no_wrap=True)),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            # On a narrow terminal the text wraps, and doesn't squeeze out the bar.
            TextColumn("{task.description}", table_column=Column(no_wrap=False)),
            console=console,
            redirect_stderr=sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("starting", total=1)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        self._print()

    def update(self, fraction: float, text: str) -> None:
        if self._console.is_terminal:
            self._bar.update(self._task, completed=min(fraction, 1), description=text)
        else:
            self._unprinted = text
            if time.monotonic() >= self._due:
                self._due = time.monotonic() + self._interval
                self._print()

    def _print(self) -> None:
        if self._unprinted:
            print(self._unprinted, file=self._console.file, flush=True)
            self._unprinted = ""
