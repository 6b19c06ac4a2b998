"""Progress as a bar on a terminal, and as plain lines elsewhere."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


class ProgressDisplay:
    def __init__(self, console: Console, seconds_between_lines: float = 2.0) -> None:
        self._console = console
        self._interval = seconds_between_lines
        self._due = 0.0
        self._unprinted = ""
        columns = (BarColumn(20), TaskProgressColumn(), TimeElapsedColumn())
        self._bar = Progress(*columns, TextColumn("{task.description}"), console=console)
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
