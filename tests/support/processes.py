"""Real processes, with their output collected as it comes."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support import http
from tests.support.waiting import WAIT_SECONDS, until

GRADNET = [sys.executable, "-m", "gradnet"]
_MORE_PATH = os.pathsep.join([str(Path(__file__).parents[2] / ".tools/bin"), "/usr/sbin"])


def skip_for_want_of(what):
    """Skip the test, or with REQUIRE_PROGRAMS fail it. `.ci/run` installs all that tests need."""
    (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(f"needs {what}")


def program(name):
    """The path of an outside program."""
    return shutil.which(name) or shutil.which(name, path=_MORE_PATH) or skip_for_want_of(name)


class Process:
    def __init__(self, command, env=None, cwd=None):
        self.popen = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1", **(env or {})},
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.pid = self.popen.pid
        self._lines = {self.popen.stdout: [], self.popen.stderr: []}
        self._readers = [
            threading.Thread(target=self._collect, args=[pipe], daemon=True) for pipe in self._lines
        ]
        for reader in self._readers:
            reader.start()

    @property
    def stdout(self):
        return "".join(self._lines[self.popen.stdout])

    @property
    def stderr(self):
        return "".join(self._lines[self.popen.stderr])

    @property
    def complaints(self):
        """Its stderr, without the lines in which peers announce their run."""
        return re.sub(r"(?m)^\S+ (began|joined|resumed) run \w+ at step .*\n", "", self.stderr)

    @property
    def output(self):
        return self.stdout + self.stderr

    def expect(self, pattern):
        """Wait until `pattern` is in stdout or stderr, and return the match."""

        def found():
            ended = not any(reader.is_alive() for reader in self._readers)
            match = re.search(pattern, self.output)
            assert match or not ended, f"ended without {pattern!r}:\n{self.output}"
            return match

        return until(found)

    def tell(self, line=""):
        """Write a line to its stdin."""
        print(line, file=self.popen.stdin, flush=True)

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self):
        """Its exit status, once it has ended and all its output is in."""
        status = self.popen.wait(WAIT_SECONDS)
        for reader in self._readers:
            reader.join(WAIT_SECONDS)
        return status

    def stop(self):
        """Kill it and its process group."""
        if self.popen.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()
        with contextlib.suppress(BrokenPipeError):
            self.popen.stdin.close()

    def _collect(self, pipe):
        with pipe:
            for line in pipe:
                self._lines[pipe].append(line)


class Daemon(Process):
    """`gradnet coordinator`. Keywords become flags."""

    def __init__(self, listen="127.0.0.1:0", **settings):
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
        super().__init__([*GRADNET, "coordinator", f"--listen={listen}", *flags])
        self.token = settings.get("token")

    @property
    def url(self):
        return self.expect(r"listening on (\S+)")[1]

    def get(self, path):
        return http.get(self.url + path, self.token)

    def stats(self):
        return self.get("/stats")
