import contextlib
import os
import signal
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, settings

from tests.support import use_temporary_user_folder
from tests.support.hosted import Hosted
from tests.support.processes import GRADNET, Daemon, Process

pytest.register_assert_rewrite("tests.sharded.site")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

use_temporary_user_folder()  # A new one, as the workers of pytest-xdist inherit their parent's.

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
    """`coordinator(**settings)` serves a coordinator from this process."""
    return lambda **settings: stopped_later(Hosted(**settings))


@pytest.fixture
def daemon(stopped_later):
    """`daemon(**settings)` starts a coordinator as a process."""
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
