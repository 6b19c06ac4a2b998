"""Signals reach the workers, and no process outlives launch."""

import contextlib
import re
import signal
import sys

import psutil
import pytest

from gradnet.cli.launch import supervisor
from tests.cli.programs import alive, python, shell
from tests.support.waiting import until

REPORTS_SIGNALS = """
    def report(number, frame):
        os.write(1, f"got {number}\\n".encode())
        if number != signal.SIGUSR1 and sys.argv[1] == "obey":
            sys.exit()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, report)
    print("ready", os.getpid())
    for _ in range(1200): time.sleep(0.1)
"""

# On Linux, the second child leaves the worker's session and has a child of its own.
HAS_DESCENDANTS = """
    subprocess.Popen(["sleep", "120"])
    subprocess.Popen(
        ["sh", "-c", "sleep 120 & echo forked; wait"],
        start_new_session=sys.platform == "linux",
        stdout=subprocess.PIPE,
    ).stdout.readline()
    print("ready", os.getpid())
    while not os.path.exists("finish"): time.sleep(0.01)
"""


@pytest.fixture
def launched(command, tmp_path):
    """`launched(source, *argv)` gives a launch of two ready workers, and its descendants."""
    descendants = []

    def start(source, *argv):
        launch = command("launch", "-n2", *python(source), *argv, cwd=tmp_path)
        launch.expect(r"(?s)\] ready .*\] ready ")
        descendants.extend(psutil.Process(launch.pid).children(recursive=True))
        return launch, descendants

    yield start
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def test_signals_reach_each_worker_once_and_a_stop_signal_sets_the_status(launched):
    launch, _ = launched(REPORTS_SIGNALS, "obey")
    launch.signal(signal.SIGUSR1)
    until(lambda: launch.stdout.count("got") == 2)
    launch.signal(signal.SIGTERM)
    assert launch.wait() == 143
    for name in ("worker-1", "worker-2"):
        assert re.findall(rf"{name}\] got (\d+)", launch.stdout) == [f"{signal.SIGUSR1}", "15"]
    assert "Traceback" not in launch.stderr


def test_workers_end_in_their_own_way_when_a_scheduler_signals_every_process(launched):
    launch, descendants = launched(REPORTS_SIGNALS, "obey")
    for process in descendants:  # Parents come first.
        process.terminate()
    assert launch.wait() == 0
    assert launch.stdout.count("got 15") == 2


def test_a_second_signal_kills_workers_that_ignore_the_first(launched):
    launch, descendants = launched(REPORTS_SIGNALS, "ignore")
    launch.signal(signal.SIGINT)
    until(lambda: launch.stdout.count("got") == 2)
    launch.signal(signal.SIGINT)
    assert launch.wait() == 130
    assert not any(map(alive, descendants))


def test_a_worker_that_ignores_the_signal_is_killed_after_the_grace_period(cli, monkeypatch):
    monkeypatch.setattr(supervisor, "GRACE_SECONDS", 0.1)
    stubborn = shell(f"trap '' TERM; kill -TERM {psutil.Process().pid}; sleep 600")
    assert cli("launch", "-n1", *stubborn).status == 143


@pytest.mark.parametrize(
    ("number", "status"), [(None, 0), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_no_process_outlives_a_launch_however_it_ends(launched, tmp_path, number, status):
    launch, descendants = launched(HAS_DESCENDANTS)
    assert len(descendants) >= 8
    if number:
        launch.signal(number)
    else:
        (tmp_path / "finish").touch()
    assert launch.wait() == status
    until(lambda: not any(map(alive, descendants)))
    if not number and sys.platform == "linux":  # Not even a zombie is left.
        assert not any(process.is_running() for process in descendants)
