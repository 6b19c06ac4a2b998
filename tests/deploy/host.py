"""Runs a deployment's commands as local processes. Only hosts, ports and paths are changed."""

import contextlib
import itertools
import json
import os
import re
import secrets
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support import http
from tests.support.pages import sample
from tests.support.processes import Process, program
from tests.support.waiting import WAIT_SECONDS, until

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
TOKEN, MONITOR_TOKEN = secrets.token_hex(), secrets.token_hex()
TOKENS = {"GRADNET_TOKEN": TOKEN, "GRADNET_MONITOR_TOKEN": MONITOR_TOKEN}
# With fewer than three members the run pauses, so it can't end before a lost worker is replaced.
ALL_THREE = {"GRADNET_MIN_PEERS": "3", "GRADNET_EPOCHS": "60"}


class Container(Process):
    def stop(self):
        """tini and torchrun give their children process groups, which would outlive them."""
        for child in self.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        super().stop()

    def descendants(self):
        running = self.popen.poll() is None
        return psutil.Process(self.pid).children(recursive=True) if running else []


class Host:
    """One deployment: its folders, and the loopback ports that stand in for its own."""

    def __init__(self, path, keep):
        self.path = path
        self._keep = keep
        self._numbers = itertools.count()
        with socket.socket() as first, socket.socket() as second:
            self.ports = {}
            for port, held in (("7700", first), ("9090", second)):
                held.bind(("127.0.0.1", 0))
                self.ports[port] = held.getsockname()[1]
        self.url = self.local("http://127.0.0.1:7700")

    def folder(self, name=None):
        """The folder of that name, or without a name a new one."""
        path = self.path / (name or f"folder-{next(self._numbers)}")
        path.mkdir(exist_ok=True)
        return path

    def local(self, text, paths=None, names=()):
        """`text` with `paths` replaced, and with loopback for the host `names` that resolve."""
        if paths:
            known = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
            text = re.sub(rf"(?<![\w/])({known})(?![\w-])", lambda m: str(paths[m[1]]), text)

        def address(match):
            assert match[1] in ("0.0.0.0", "127.0.0.1", *names), f"{match[0]} leads nowhere"
            return f"127.0.0.1:{self.ports[match[2]]}"

        return re.sub(r"([\w.-]+):(\d{4})\b", address, text)

    def start(self, words, environment, paths=None, names=(), cwd=None):
        """The process inherits none of our variables, and must leave its directory empty."""
        root = self.folder("read-only")
        base = {key: value for key, value in os.environ.items() if key.startswith("PYTHONPYCACHE")}
        base |= {"PATH": f"{BIN}{os.pathsep}{os.defpath}", "HOME": "/proc/none"}  # No home.
        base |= {"TMPDIR": (paths or {}).get("/tmp") or self.folder()}
        own = {key: self.local(value, paths, names) for key, value in environment.items()}
        variables = [f"{key}={value}" for key, value in (base | own).items()]
        words = [self.local(str(word), paths, names) for word in words]
        return self._keep(Container(["env", "-i", *variables, *words], cwd=cwd or root))

    def stats(self, url=None):
        return http.get(f"{url or self.url}/stats", MONITOR_TOKEN)

    def in_mid_run(self, url=None):
        return until(lambda: (stats := self.stats(url))["step"] > 10 and stats)


def instructions(name):
    """The arguments of each such instruction in the Dockerfile, over all stages."""
    text = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{name} (.*)", text, re.MULTILINE)


def image():
    """The entry point of the Dockerfile's image, and its variables other than PATH."""
    first, *rest = json.loads(instructions("ENTRYPOINT")[-1])
    pairs = [word.split("=", 1) for line in instructions("ENV") for word in shlex.split(line)]
    return [program(first), *rest], {key: value for key, value in pairs if key != "PATH"}


def check(name, *words, cwd=None, env=None):
    """Run a program that only reads files, out of reach of our own Docker and kubectl settings."""
    home = {"HOME": str(cwd or "/nonexistent"), "PATH": os.defpath}
    return subprocess.run(
        [program(name), *map(str, words)],
        cwd=cwd,
        env=home | (env or {}),
        capture_output=True,
        text=True,
        timeout=WAIT_SECONDS,
    )


def write_variables(path, variables):
    with path.open("a") as file:
        file.writelines(f"{key}={value}\n" for key, value in variables.items())


def documented(marker):
    """The one block of code in docs/deploy.md that holds `marker`."""
    return sample("deploy", marker).text


def hashes(process):
    return re.findall(r"model hash (\w+)", process.output)


def one_hash(workers):
    """Wait for all to succeed with the same model."""
    for worker in workers:
        assert worker.wait() == 0, worker.output
    (only,) = {hashes(worker)[-1] for worker in workers}
    return only
