"""What a benchmark reports."""

import os
import platform
import re
import signal
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

KIB = 2**10
MIB = 2**20


class Figure(NamedTuple):
    work: str
    measured: str
    target: str = ""
    met: bool | None = None

    def judged(self, target: str, met: bool) -> "Figure":
        return self._replace(target=target, met=met)

    def __str__(self) -> str:
        verdict = {True: "met", False: "MISSED", None: "-"}[self.met]
        target = f" (target: {self.target})" if self.target else ""
        return f"{verdict:6} {self.work}: {self.measured}{target}"


def report(figures: Iterable[Figure]) -> int:
    """Print each figure as it comes. The exit status is 1 if any missed its target."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that everything is cleaned up.
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "aiohttp", "torch"))
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {versions}")
    missed = False
    for figure in figures:
        print(figure, flush=True)
        missed |= figure.met is False
    return int(missed)


def memory_of(pid: int, field: str) -> int:
    """A field of /proc/PID/status, such as `VmHWM`, in bytes."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * KIB


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.{2 if seconds < 0.01 else 0}f} ms"


def size(nbytes: int) -> str:
    return f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"
