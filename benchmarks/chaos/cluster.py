"""A coordinator and its nodes as processes that can be struck, and all that the peers report.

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
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from benchmarks.chaos.relay import Relay
from benchmarks.chaos.seat import Seat
from benchmarks.chaos.trainee import Report, train
from benchmarks.groups import ENVIRONMENT
from benchmarks.network import LOOPBACK
from gradnet.cli.main import main as gradnet_command
from gradnet.config import ReducerConfig
from gradnet.reducer.spare import lend
from gradnet.transport.loop import run

PEERS = ("a", "b", "c", "d")
SPARE = "r"
LISTENERS = (*PEERS[:-1], SPARE)
"""In a sharded run. The last peer only dials out."""
HEARTBEAT_TIMEOUT = 0.5
_BANDWIDTH = "1Gbit"  # Stated, so that each node counts as a machine and all get a share.
_COORDINATOR = "coordinator"
_STUCK_SECONDS = 20
_IMPORTED_LATE = ("gradnet.cli.coordinator", "gradnet.peer.blocking", "numpy.random", "ml_dtypes")
_FORKS = multiprocessing.get_context("forkserver")


class Setup(NamedTuple):
    hidden: int
    sharded: bool = False
    compression: str = "none"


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
    def __init__(self, setup: Setup, state_dir: Path, log: Path) -> None:
        self.reports: list[Report] = []
        self.latest: dict[str, Report] = {}
        self.injuries: list[Injury] = []
        self.hurt: dict[str, Injury] = {}
        self.spare_is_down = False
        nodes, listeners = ((*PEERS, SPARE), LISTENERS) if setup.sharded else (PEERS, ())
        self._ports = {name: _FORKS.RawValue(ctypes.c_int, 0) for name in (*nodes, _COORDINATOR)}
        self.relays = {name: Relay(partial(self._port_of, _COORDINATOR)) for name in nodes}
        """Each node's link to the coordinator."""
        self.fronts = {name: Relay(partial(self._port_of, name)) for name in listeners}
        """The paths from all others to each node that listens."""
        self._setup, self._state_dir, self._log = setup, state_dir, log
        self._processes: dict[str, BaseProcess] = {}
        self._epochs = _FORKS.RawValue(ctypes.c_int, 2**30)
        self._inbox, self._outbox = _FORKS.Pipe(duplex=False)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        os.environ["OMP_NUM_THREADS"] = "1"  # The fork server reads it when it imports NumPy.
        _FORKS.set_forkserver_preload([__name__, *_IMPORTED_LATE])
        loop = asyncio.get_running_loop()
        loop.add_reader(self._inbox, self.read_reports)
        with self._inbox, self._outbox, contextlib.ExitStack() as stack:
            stack.callback(loop.remove_reader, self._inbox)
            stack.callback(self._kill_all)
            await self._start_coordinator()
            for relay in (*self.relays.values(), *self.fronts.values()):
                await relay.start()
                stack.callback(relay.close)
            for name in self.relays:
                self.start_node(name)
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

    def start_node(self, name: str) -> None:
        options = {}
        if front := self.fronts.get(name):
            listen = f"{LOOPBACK.address}:0"
            options = {"listen": listen, "advertise": front.address, "bandwidth": _BANDWIDTH}
        seat = Seat(name, f"http://{self.relays[name].address}", options, self._ports[name])
        if name == SPARE:
            self._start(name, _lend, seat)
        else:
            self._start(name, train, seat, self._setup.hidden, self._epochs, self._outbox)

    def signal(self, name: str, number: signal.Signals) -> None:
        pid = self._processes[name].pid
        assert pid
        os.kill(pid, number)

    def kill(self, name: str) -> None:
        process = self._processes.pop(name)
        process.kill()
        process.join()
        self._ports[name].value = 0
        process.close()

    async def restart_coordinator(self, keep_journal: bool) -> None:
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
            f"--compression={self._setup.compression}",
            f"--bandwidth={_BANDWIDTH}",
        ]
        ours, stdout = _FORKS.Pipe(duplex=False)
        with ours, stdout:
            self._start(_COORDINATOR, _coordinate, flags, stdout)
            await self.until(ours.poll, "the coordinator to listen")
            self._ports[_COORDINATOR].value = int(os.read(ours.fileno(), 1024).split(b":")[-1])

    def _port_of(self, name: str) -> int:
        return int(self._ports[name].value)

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


def _lend(seat: Seat) -> None:
    config = ReducerConfig(coordinator=seat.url, token=os.environ["GRADNET_TOKEN"], **seat.options)
    run(lend(config, seat.name, seat.announce))


def _coordinate(flags: list[str], stdout: "Connection") -> None:
    os.dup2(stdout.fileno(), sys.stdout.fileno())
    sys.exit(gradnet_command(["coordinator", *flags]))
