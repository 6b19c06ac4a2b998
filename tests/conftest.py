import atexit
import contextlib
import os
import shutil
import signal
import sys
import tempfile
import textwrap

import pytest
from hypothesis import HealthCheck, settings

from tests.support.hosted import Hosted
from tests.support.processes import GRADNET, Daemon, Process

pytest.register_assert_rewrite("tests.sharded.site")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

# gradnet keeps tokens here, and not in the real home. It is set for fixtures of any scope.
os.environ["XDG_STATE_HOME"] = os.environ["LOCALAPPDATA"] = _state = tempfile.mkdtemp()
os.environ.pop("GRADNET_HOME", None)
atexit.register(lambda pid=os.getpid(): pid == os.getpid() and shutil.rmtree(_state, True))  # noqa: B008

# A shell starts background jobs with SIGINT ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for variable in list(os.environ):
        if variable.startswith("GRADNET_") or variable.lower().endswith("_proxy"):
            monkeypatch.delenv(variable)


@pytest.fixture
def stopped_later():
    """Takes anything with `stop()`, and stops it when the test ends."""
    with contextlib.ExitStack() as stack:

        def keep(thing):
            stack.callback(thing.stop)
            return thing

        yield keep


@pytest.fixture
def coordinator(stopped_later):
    """`coordinator(**settings)` serves one from this process."""
    return lambda **settings: stopped_later(Hosted(**settings))


@pytest.fixture
def daemon(stopped_later):
    """`daemon(**settings)` starts one as a process."""
    return lambda **settings: stopped_later(Daemon(**settings))


@pytest.fixture
def command(stopped_later):
    """`command("stats", url, env=..., cwd=...)` starts the gradnet command."""
    return lambda *words, **options: stopped_later(Process([*GRADNET, *words], **options))


@pytest.fixture
def script(stopped_later):
    """`script(source, *argv, env=...)` starts a Python program."""

    def start(source, *argv, **options):
        words = [sys.executable, "-c", textwrap.dedent(source), *argv]
        return stopped_later(Process(words, **options))

    return start
