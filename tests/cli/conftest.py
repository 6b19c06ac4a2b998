import logging
import signal
import socket
from typing import NamedTuple

import pytest

from gradnet.cli.main import main


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def cli(capsys, monkeypatch):
    """`cli(*words)` runs the command in this process, and undoes what it sets up there."""

    def run(*words):
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]
        handlers = {number: signal.getsignal(number) for number in numbers}
        level = logging.getLogger("gradnet").level
        with monkeypatch.context() as patch:
            patch.setattr(logging.root, "handlers", [])
            try:
                status = main([str(word) for word in words])
            except SystemExit as stop:
                status = stop.code
            finally:
                logging.getLogger("gradnet").setLevel(level)
                for number, handler in handlers.items():
                    signal.signal(number, handler)
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def refusal(cli):
    """`refusal(*words)` checks that the command exits 2 with a single line, and returns it."""

    def run(*words):
        status, stdout, stderr = cli(*words)
        assert (status, stdout, len(stderr.splitlines())) == (2, "", 1), stderr
        return stderr.strip()

    return run


@pytest.fixture
def busy_address():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        yield f"127.0.0.1:{taken.getsockname()[1]}"


@pytest.fixture
def dead_url():
    """Refuses connections. The port stays bound, so that no other process can take it."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def toml(tmp_path):
    """`toml(text)` writes a settings file, and returns its path."""

    def write(text, name="run.toml"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write
