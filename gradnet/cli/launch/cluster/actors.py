"""What runs on the cluster's nodes. An actor starts empty, also when Ray has restarted it.

Tokens come as arguments of methods: Ray stores and logs an actor's options and variables.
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

from gradnet.cli.launch.supervisor import Contact, Embedded
from gradnet.cli.launch.worker_env import bypass_proxy
from gradnet.cli.launch.workers import Exit, Workers
from gradnet.cli.process import allow_many_files
from gradnet.coordinator.daemon import Coordinator
from gradnet.errors import GradnetError
from gradnet.monitor.reports import PeerReport
from gradnet.settings.base import ENV_PREFIX
from gradnet.settings.models import CoordinatorConfig

T = TypeVar("T")
Line = tuple[str, bool]

_BACKLOG = 1000


class _Outbox(queue.Queue[T]):
    """Any thread puts in what launch is to fetch."""

    def __init__(self) -> None:
        super().__init__(_BACKLOG)
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()

    def put(self, item: T, block: bool = True, timeout: float | None = None) -> None:
        with contextlib.suppress(queue.Full):
            super().put(item, block, timeout)
        self._loop.call_soon_threadsafe(self._news.set)

    async def fetch(self, work: asyncio.Task[Any]) -> list[T]:
        """Wait for some items. There are none only once `work` is done."""
        work.add_done_callback(wake := lambda _: self._news.set())
        while self.empty() and not work.done():
            self._news.clear()
            await self._news.wait()
        work.remove_done_callback(wake)
        return [self.get_nowait() for _ in range(self.qsize())]


class WorkerActor:
    """Holds one worker's resources, and runs its command as local launch would."""

    def __init__(self) -> None:
        self._workers: Workers | None = None

    async def node(self) -> str:
        return str(ray.util.get_node_ip_address())

    async def start(
        self, name: str, command: Sequence[str], variables: Mapping[str, str], cwd: str, python: str
    ) -> None:
        """`cwd` and `python` are those of launch."""
        await self.kill()  # Launch may have lost touch with this actor for a while.
        lines = self._lines = _Outbox[Line]()
        try:
            os.chdir(cwd)
        except OSError:
            lines.put((f"this node has no directory {cwd}; running in {os.getcwd()}", True))
        if command[0] == python:
            command = [sys.executable, *command[1:]]
        self._workers = Workers(lambda _, line, is_stderr: lines.put((line, is_stderr)))
        self._workers.start(name, command, _on_this_node(variables))
        self._exit = asyncio.create_task(self._workers.next_exit())

    async def read(self) -> list[Line] | Exit | None:
        """The next lines, and after the last one the exit. None if nothing was started here."""
        if not self._workers:
            return None
        return await self._lines.fetch(self._exit) or self._exit.result()

    async def send_signal(self, number: int) -> None:
        if self._workers:
            self._workers.send_signal(number)

    async def kill(self) -> None:
        if self._workers:
            self._workers.kill()


def _on_this_node(variables: Mapping[str, str]) -> dict[str, str]:
    """The node's variables hold Ray's choice of GPUs. `python` is the one that runs Ray."""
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
        self._embedded: Embedded | None = None

    async def start(self, config: CoordinatorConfig, level: int) -> Contact:
        if not self._embedded:
            allow_many_files()
            self._records = _Outbox[logging.LogRecord]()
            logger = logging.getLogger("gradnet")
            logger.handlers = [logging.handlers.QueueHandler(self._records)]
            logger.setLevel(level)
            self._coordinator = await Coordinator(config).__aenter__()
            self._serving = asyncio.create_task(self._serve())
            self._embedded = Embedded(self._coordinator)
        return self._embedded.contact

    async def read(self) -> list[logging.LogRecord] | GradnetError | None:
        """The next records of its log; none after `stop`, or else why it has ended.

        None if nothing was started here.
        """
        if not self._embedded:
            return None
        return await self._records.fetch(self._serving) or self._serving.result() or []

    async def stop(self) -> None:
        if self._embedded:
            self._coordinator.ended.set()

    async def expect(self, start_peers: int, only_if_founding: bool) -> None:
        if self._embedded:
            self._embedded.expect(start_peers, only_if_founding)

    async def waiting(self) -> bool:
        return bool(self._embedded and await self._embedded.waiting())

    async def peers(self) -> list[PeerReport]:
        return await self._embedded.peers() if self._embedded else []

    async def _serve(self) -> GradnetError | None:
        await self._coordinator.ended.wait()
        try:
            await self._coordinator.__aexit__(None, None, None)
        except Exception as error:
            return GradnetError(f"the coordinator has failed: {error}")
        return None
