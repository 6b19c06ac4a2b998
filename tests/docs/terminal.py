"""Types a page's commands as a reader would, with every host that they name on loopback."""

import json
import os
import re
import sys
from pathlib import Path

from tests.support.namespace import Namespace
from tests.support.processes import program

_HOSTS = re.compile(r"\b(HOST|trainbox(\.example\.org)?)\b")
_SERVES = re.compile(r"gradnet (coordinator|reducer)\b")
_TRAINS = re.compile(r"(\w+=\S+ )*(gradnet peer|python train\.py)")
_VARIABLES = "python -c 'import json, os; print(json.dumps(dict(os.environ)))'"


class Terminal:
    """A line that serves or trains gets a terminal of its own. A coordinator replaces the last."""

    def __init__(self, folder):
        self._namespace, self._folder = Namespace(), folder
        self._variables = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        self._variables["GRADNET_HOME"] = str(folder / "gradnet-home")
        self._started, self._training, self._coordinator = [], [], None

    def type(self, text):
        """Lines of `sh`, or a `console` transcript, whose output is then expected."""
        if not text.startswith("$ "):
            text = re.sub(r"^(?=.)", "$ ", text, flags=re.MULTILINE)
        for entry in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
            line, *output = entry.strip().splitlines()
            # A log line is an example of one, and tests/observability has the real thing.
            self._enter(line, [each for each in output if not each.startswith("{")])

    def finish(self):
        for process in self._training:
            assert process.wait() == 0, process.output

    def stop(self):
        for process in self._started:
            process.stop()
        self._namespace.stop()

    def _enter(self, line, output):
        line = _HOSTS.sub("localhost", line).replace("TOKEN=...", "TOKEN=$GRADNET_TOKEN")
        if "sha256:" in line:
            line = re.sub(r"sha256:\S+", self._coordinator.expect(r"sha256:\w+")[0], line)
        if "gradnet://..." in line:
            line = line.replace("gradnet://...", self._coordinator.expect(r"gradnet://\S+")[0])
        if line.startswith("export "):
            self._variables = json.loads(self._ended(self._start(f"{line}\n{_VARIABLES}")).stdout)
            return
        mistake = any(re.match(r"gradnet \w+: ", each) for each in output)
        serves = not mistake and _SERVES.search(line)
        if serves and serves[1] == "coordinator" and self._coordinator:
            self._coordinator.stop()
        process = self._start(line)
        if serves:
            process.expect("listening on")
            self._coordinator = process if serves[1] == "coordinator" else self._coordinator
        elif "--watch" in line:
            process.expect("step")
        elif _TRAINS.match(line):
            self._training.append(process)
        else:
            self._ended(process, 2 if mistake else 0)
        if "curl" in line:
            assert "error" not in json.loads(process.stdout)
        for each in output:
            process.expect(re.sub(r"(sha256:\w+)?\\\.\\\.\\\.", ".*", re.escape(each)))

    def _start(self, line):
        if "curl" in line:
            program("curl")
        process = self._namespace.run("bash", "-c", line, env=self._variables, cwd=self._folder)
        self._started.append(process)
        return process

    def _ended(self, process, status=0):
        assert process.wait() == status, f"{process.popen.args[-1]}\n{process.output}"
        return process
