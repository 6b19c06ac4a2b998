"""Scripts in files, as a job is derived from a script's name."""

import sys

import pytest

from tests.support.processes import Process


@pytest.fixture
def program(stopped_later, tmp_path):
    """`program("folder/train.py", source, *argv)` writes a script and starts it.

    With `module=` it is started by `python -m`.
    """

    def start(name, source, *argv, module=None, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source.encode())
        words = [sys.executable, *(["-m", module] if module else [path]), *argv]
        return stopped_later(Process(words, cwd=tmp_path, **options))

    return start
