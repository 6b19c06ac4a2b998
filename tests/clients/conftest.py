import os
import re
import shlex
import signal
import sys

import pytest

from tests.clients.peers import Runs
from tests.clients.support import EXAMPLES, ROOT, common_report, finish
from tests.support.processes import Process

KILLED_AT_ITS_SECOND_UPDATE = """
import itertools, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

updates = itertools.count(1)
register_optimizer_step_post_hook(
    lambda *_: signal.raise_signal(signal.SIGKILL) if next(updates) == 2 else None
)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES), prepend=os.pathsep)


@pytest.fixture
def launch(command):
    """`launch(name, *flags)` starts the command in that example's docstring."""

    def start(name, *flags):
        line = re.search(r"gradnet (launch .*)", (EXAMPLES / name).read_text())[1]
        words = [sys.executable if word == "python" else word for word in shlex.split(line)]
        return command(*words, *flags, cwd=ROOT)

    return start


@pytest.fixture
def replace_a_peer(coordinator, stopped_later):
    """Runs an example on two peers, kills one, and starts a third, for which the run must wait.

    Gives the survivors' report, and the records of the steps.
    """

    def run(example, *flags):
        hosted = coordinator(min_peers=2, heartbeat_timeout="1m", timeout="5m")

        def start(name, *options):
            words = [sys.executable, *options, EXAMPLES / example, *flags]
            settings = {"GRADNET_COORDINATOR": hosted.url, "GRADNET_NAME": name}
            return stopped_later(Process(words, env=settings))

        founder = start("founder")
        finish(start("victim", "-c", KILLED_AT_ITS_SECOND_UPDATE), -signal.SIGKILL)
        report = common_report(founder, start("joiner"), peers=2)
        return report, [hosted.get(f"/steps/{n}") for n in range(1, report.step + 1)]

    return run


@pytest.fixture
def runs(tmp_path, coordinator, stopped_later):
    return Runs(tmp_path, coordinator, stopped_later)
