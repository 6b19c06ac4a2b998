"""A coordinator and its peers as processes that can be struck, and all that the peers report.

They come from a fork server, so that a restart takes milliseconds and not a second of imports.
"""

import asyncio
import contextlib
import ctypes
import logging
import math
import multiprocessing
import os
import shutil
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from benchmarks.chaos.relay import Relay
from benchmarks.chaos.trainee import Report, train
from benchmarks.groups import ENVIRONMENT
from benchmarks.network import LOOPBACK
from gradnet.cli.main import main as gradnet_command

PEERS = ("a", "b", "c", "d")
HEARTBEAT_TIMEOUT = 0.5
_COORDINATOR = "coordinator"
_STUCK_SECONDS = 20
_FORKS = multiprocessing.get_context("forkserver")


@dataclass
class Injury:
    """A peer is no survivor from `struck` until it is `back`."""

    kind: str
    name: str
    struck: float
    mended: float = math.inf
    """When it was started again, thawed, or given its link back."""
    back: float = math.inf
    """When it had a result with work in it that it began after that."""


class Cluster:
    def __init__(self, hidden: int, state_dir: Path, log: Path) -> None:
        self.reports: list[Report] = []
        self.latest: dict[str, Report] = {}
        self.injuries: list[Injury] = []
        self.hurt: dict[str, Injury] = {}
        self.relays = {name: Relay(lambda: self._port) for name in PEERS}
        self._hidden, self._state_dir, self._log = hidden, state_dir, log
        self._port: int | None = None
        self._processes: dict[str, BaseProcess] = {}
        self._epochs = _FORKS.RawValue(ctypes.c_int, 2**30)
        self._inbox, self._outbox = _FORKS.Pipe(duplex=False)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        os.environ["OMP_NUM_THREADS"] = "1"  # The fork server reads it when it imports NumPy.
        _FORKS.set_forkserver_preload(
            [__name__, "gradnet.cli.coordinator", "gradnet.peer.blocking", "numpy.random"]
        )
        loop = asyncio.get_running_loop()
        loop.add_reader(self._inbox, self.read_reports)
        with self._inbox, self._outbox, contextlib.ExitStack() as stack:
            stack.callback(loop.remove_reader, self._inbox)
            stack.callback(self._kill_all)
            await self._start_coordinator()
            for name, relay in self.relays.items():
                await relay.start()
                stack.callback(relay.close)
                self.start_peer(name)
            yield

    async def finish(self) -> None:
        """Have the peers train to the end of an epoch, and leave."""
        self._epochs.value = max(report.epoch for report in self.latest.values()) + 2
        peers = [self._processes[name] for name in PEERS]
        await self.until(lambda: all(peer.exitcode == 0 for peer in peers), "the peers to finish")
        self.read_reports()

    async def until(self, condition: Callable[[], bool], what: str) -> None:
        """Raises if that takes too long, or if a process ends in an error of its own."""
        deadline = time.monotonic() + _STUCK_SECONDS
        while not condition():
            failed = [name for name, process in self._processes.items() if process.exitcode]
            if failed or time.monotonic() > deadline:
                problem = f"{failed[0]} failed" if failed else f"{_STUCK_SECONDS} s passed"
                tail = "\n".join(self._log.read_text().splitlines()[-40:])
                raise RuntimeError(f"{problem} while waiting for {what}. The log ends:\n{tail}")
            await asyncio.sleep(0.005)

    def read_reports(self) -> None:
        while self._inbox.poll():
            report: Report = self._inbox.recv()
            self.reports.append(report)
            self.latest[report.name] = report
            injury = self.hurt.get(report.name)
            if report.offered and report.step and not report.included and not injury:
                self.note(f"step {report.step} discards the work of the survivor {report.name}")
            if injury and report.included and report.offered and report.began > injury.mended:
                for earlier in self.injuries:
                    if earlier.name == report.name:
                        earlier.back = min(earlier.back, report.ended)
                del self.hurt[report.name]

    def note(self, text: str) -> None:
        with self._log.open("a") as log:
            print(f"{time.time():.3f} chaos {text}", file=log)

    def start_peer(self, name: str) -> None:
        url = self.relays[name].url
        self._start(name, train, url, name, self._hidden, self._epochs, self._outbox)

    def signal(self, name: str, number: signal.Signals) -> None:
        pid = self._processes[name].pid
        assert pid
        os.kill(pid, number)

    def kill(self, name: str) -> None:
        process = self._processes.pop(name)
        process.kill()
        process.join()
        process.close()

    async def restart_coordinator(self, keep_journal: bool) -> None:
        self._port = None
        self.kill(_COORDINATOR)
        if not keep_journal:
            shutil.rmtree(self._state_dir)
        await self._start_coordinator()

    async def _start_coordinator(self) -> None:
        flags = [
            f"--listen={LOOPBACK.address}:0",
            f"--state-dir={self._state_dir}",
            f"--start-peers={len(PEERS)}",
            f"--heartbeat-timeout={HEARTBEAT_TIMEOUT}",
        ]
        ours, stdout = _FORKS.Pipe(duplex=False)
        with ours, stdout:
            self._start(_COORDINATOR, _coordinate, flags, stdout)
            await self.until(ours.poll, "the coordinator to listen")
            self._port = int(os.read(ours.fileno(), 1024).split(b":")[-1])

    def _start(self, name: str, work: Callable[..., None], *arguments: object) -> None:
        process = _FORKS.Process(target=_run, args=(name, ENVIRONMENT, self._log, work, arguments))
        process.start()
        self._processes[name] = process

    def _kill_all(self) -> None:
        for name in list(self._processes):
            self.kill(name)


def _run(
    name: str,
    environment: dict[str, str],
    log: Path,
    work: Callable[..., None],
    arguments: tuple[object, ...],
) -> None:
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    logging.basicConfig(format=f"%(created).3f {name} %(levelname)s %(message)s")
    work(*arguments)


def _coordinate(flags: list[str], stdout: "Connection") -> None:
    os.dup2(stdout.fileno(), sys.stdout.fileno())
    sys.exit(gradnet_command(["coordinator", *flags]))
