"""The job of a peer: the one that the user names, or else what can be told about its program."""

import sys
import sysconfig
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import xxhash

from gradnet.protocol.jobs import COMMAND, SCRIPT, Job, derived_job

_INSTALLED = ("stdlib", "purelib", "platlib", "scripts")


def job_of(name: str | None, facets: Mapping[str, str]) -> Job:
    """`facets` describe what is trained. Unless they name a script, the running one is added."""
    if name:
        return Job(name)
    return derived_job(facets if SCRIPT in facets else {**_running_script(), **facets})


@cache  # The file may be edited while the program runs.
def _running_script() -> dict[str, str]:
    """The script's name, and hashes of its text and arguments.

    Empty for a notebook, `python -c` or an installed tool, such as a profiler or Ray's worker.
    Those run all kinds of code under one name, and the same code may be a script elsewhere.
    """
    try:
        path = Path(getattr(sys.modules["__main__"], "__file__", None) or "").resolve()
        lines = path.read_bytes().splitlines()  # So that line endings don't count.
    except OSError:
        return {}
    if any(path.is_relative_to(Path(sysconfig.get_path(key)).resolve()) for key in _INSTALLED):
        return {}
    command = " ".join(xxhash.xxh3_64_hexdigest(repr(x).encode()) for x in (lines, sys.argv[1:]))
    return {SCRIPT: path.parent.name if path.stem == "__main__" else path.name, COMMAND: command}
