import shutil
from pathlib import Path

import pytest

from tests.cli.conftest import cli, dead_url, refusal  # noqa: F401
from tests.job.support import write_blobs


@pytest.fixture(autouse=True)
def _in_a_directory_with_data_and_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    write_blobs("a.csv")
    shutil.copy(Path(__file__).with_name("probe.py"), tmp_path)


@pytest.fixture
def alone(cli, coordinator):  # noqa: F811
    """`alone(*words)` trains in this process, as the only peer of a new coordinator."""
    return lambda *words: cli("peer", coordinator().url, *words)
