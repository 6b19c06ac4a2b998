"""Peers that share `--out` on Windows, where a file in use can't be replaced."""

import sys
from pathlib import Path

import numpy as np
import pytest

from gradnet.train import files


@pytest.fixture
def busy(monkeypatch):
    """`busy(method, times)` has Windows refuse so many calls of that method of `Path`."""
    monkeypatch.setattr(sys, "platform", "win32")

    def refuse(method, times):
        real, calls = getattr(Path, method), iter(range(times))

        def call(*arguments):
            if next(calls, None) is not None:
                raise PermissionError(13, "Access is denied")
            return real(*arguments)

        monkeypatch.setattr(Path, method, call)

    return refuse


def test_a_file_that_is_busy_for_a_moment_is_written_and_read(busy, tmp_path):
    busy("replace", 2)
    busy("read_bytes", 2)
    files.write(tmp_path / "file", "model", {}, {"w": np.arange(3)})
    assert files.read(tmp_path / "file", "model")[1]["w"].tolist() == [0, 1, 2]


def test_a_file_that_stays_busy_is_left_as_it_was(busy, tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    monkeypatch.setattr(files, "_BUSY_SECONDS", 0.05)
    busy("replace", 1000)
    with pytest.raises(PermissionError):
        files.write(path, "model", {}, {})
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
