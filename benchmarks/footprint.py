"""What a base install takes on disk, and how soon its command answers. It needs a package index."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, milliseconds

ROOT = Path(__file__).parents[1]
MAX_BYTES = 170 * 10**6
MAX_HELP_SECONDS = 0.3
ROUNDS = 21


def footprint() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _, wheel = build(folder / "dist")
        environment = install(str(wheel), folder / "venv")
        nbytes = bytes_on_disk(environment)
        yield Figure(
            "gradnet and its dependencies on disk, with bytecode",
            f"{nbytes / 1e6:.0f} MB, from a wheel of {wheel.stat().st_size / 1e6:.2f} MB",
            f"under {MAX_BYTES / 1e6:.0f} MB",
            nbytes < MAX_BYTES,
        )
        seconds = _median_seconds(environment / "bin/gradnet", "--help")
        bare = _median_seconds(environment / "bin/python", "-c", "pass")
        yield Figure(
            "gradnet --help",
            f"{milliseconds(seconds)}, where Python alone takes {milliseconds(bare)}",
            f"under {milliseconds(MAX_HELP_SECONDS)}",
            seconds < MAX_HELP_SECONDS,
        )
        for command in ("coordinator", "launch"):
            seconds = _median_seconds(environment / "bin/gradnet", command, "--help")
            yield Figure(f"gradnet {command} --help", milliseconds(seconds))


def build(folder: Path) -> tuple[Path, Path]:
    """The sdist of the checkout, and the wheel of that sdist."""
    _run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def install(requirement: str, folder: Path) -> Path:
    """A new environment that holds `requirement`, what that needs, and not even pip."""
    venv.create(folder, symlinks=True)
    _run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", requirement)
    return folder


def bytes_on_disk(folder: Path) -> int:
    """In whole blocks, as `du` counts."""
    return sum(path.lstat().st_blocks * 512 for path in folder.rglob("*"))


def _median_seconds(*command: str | Path) -> float:
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        _run(*command)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _run(*command: str | Path) -> None:
    # That variable would put the bytecode outside the environment, where it isn't counted.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPYCACHEPREFIX"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
