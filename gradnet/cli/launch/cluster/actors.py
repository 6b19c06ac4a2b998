"""The Ray actors that run on the cluster's nodes. One that Ray restarts has lost its state.

Tokens are passed as arguments of methods, since Ray stores and logs an actor's options.
"""

import asyncio
import contextlib
import logging
import logging.handlers
import os
import queue
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import ray

from gradnet.cli.launch.own_coordinator import Endpoint, LocalCoordinator
from gradnet.cli.launch.worker_env import bypass_proxy
from gradnet.cli.launch.workers import KILL, LocalWorkers, WorkerExit
from gradnet.cli.process import allow_many_files
from gradnet.errors import GradnetError
from gradnet.monitor.reports import PeerReport
from gradnet.settings.base import ENV_PREFIX
from gradnet.settings.models import CoordinatorConfig

T = TypeVar("T")
Line = tuple[str, bool]

_BACKLOG = 1000


class _FetchQueue(queue.Queue[T]):
    """Output that waits for launch to fetch it. Any thread may put items in."""

    def __init__(self) -> None:
        super().__init__(_BACKLOG)
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()

    def put(self, item: T, block: bool = True, timeout: float | None = None) -> None:
        with contextlib.suppress(queue.Full):
            super().put(item, block, timeout)
        self._loop.call_soon_threadsafe(self._changed.set)

    async def fetch(self, work: asyncio.Task[Any]) -> list[T]:
        """Wait for items, and return them all. The list is empty only once `work` is done."""
        work.add_done_callback(wake := lambda _: self._changed.set())
        while self.empty() and not work.done():
            self._changed.clear()
            await self._changed.wait()
        work.remove_done_callback(wake)
        return [self.get_nowait() for _ in range(self.qsize())]


class WorkerActor:
    """Holds one worker's resources, and runs its command as local launch would."""

    def __init__(self) -> None:
        self._workers: LocalWorkers | None = None

    async def node(self) -> str:
        return str(ray.util.get_node_ip_address())

    async def start(
        self, name: str, command: Sequence[str], variables: Mapping[str, str], cwd: str, python: str
    ) -> None:
        """`cwd` and `python` are launch's own directory and interpreter."""
        # An earlier command still runs if launch lost touch with this actor.
        await self.send_signal(KILL)
        lines = self._lines = _FetchQueue[Line]()
        try:
            os.chdir(cwd)
        except OSError:
            lines.put((f"this node has no directory {cwd}; running in {os.getcwd()}", True))
        if command[0] == python:
            command = [sys.executable, *command[1:]]
        self._workers = LocalWorkers(lambda _, line, is_stderr: lines.put((line, is_stderr)))
        self._workers.start(name, command, _on_this_node(variables))
        self._exit = asyncio.create_task(self._workers.next_exit())

    async def read(self) -> list[Line] | WorkerExit | None:
        """The next lines, and after the last one the exit. None if nothing was started here."""
        if not self._workers:
            return None
        return await self._lines.fetch(self._exit) or self._exit.result()

    async def send_signal(self, number: int) -> None:
        if self._workers:
            self._workers.send_signal(number)


def _on_this_node(variables: Mapping[str, str]) -> dict[str, str]:
    """Keep the node's variables, which hold Ray's choice of GPUs. Put Ray's Python on the PATH."""
    inherited = {name: v for name, v in os.environ.items() if not name.startswith(ENV_PREFIX)}
    environment = {"PYTHONUNBUFFERED": "1", **inherited, "PWD": os.getcwd()}
    path = [os.path.dirname(sys.executable), *os.get_exec_path()]
    environment["PATH"] = os.pathsep.join(path)
    for variable, value in variables.items():
        if variable == "NO_PROXY":
            bypass_proxy(environment, value)
        else:
            environment[variable] = value
    return environment


class CoordinatorActor:
    """Serves a coordinator from its own process."""

    def __init__(self) -> None:
        self._coordinator: LocalCoordinator | None = None

    async def start(self, config: CoordinatorConfig, level: int) -> Endpoint:
        if not self._coordinator:
            allow_many_files()
            self._records = _FetchQueue[logging.LogRecord]()
            logger = logging.getLogger("gradnet")
            logger.handlers = [logging.handlers.QueueHandler(self._records)]
            logger.setLevel(level)
            self._coordinator = await LocalCoordinator(config).__aenter__()
            self._serving = asyncio.create_task(_serve(self._coordinator))
        return self._coordinator.endpoint

    async def read(self) -> list[logging.LogRecord] | GradnetError | None:
        """The next log records. At its end, why the coordinator failed, or [] if it was stopped.

        None if nothing was started here.
        """
        if not self._coordinator:
            return None
        return await self._records.fetch(self._serving) or self._serving.result() or []

    async def stop(self) -> None:
        if self._coordinator:
            self._coordinator.ended.set()

    async def set_start_peers(self, start_peers: int, only_if_founding: bool) -> None:
        if self._coordinator:
            self._coordinator.set_start_peers(start_peers, only_if_founding)

    async def is_step_waiting(self) -> bool:
        return bool(self._coordinator and await self._coordinator.is_step_waiting())

    async def peers(self) -> list[PeerReport]:
        return self._coordinator.peers() if self._coordinator else []


async def _serve(coordinator: LocalCoordinator) -> GradnetError | None:
    await coordinator.ended.wait()
    try:
        await coordinator.__aexit__(None, None, None)
    except Exception as error:
        return GradnetError(f"the coordinator has failed: {error}")
    return None
