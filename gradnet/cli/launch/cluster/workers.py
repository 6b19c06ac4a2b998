"""Launch's workers on a Ray cluster, each in an actor of its own.

Ray places an actor, and places it again when it or its node dies. Whether the command is then run
again is up to the supervisor, as on one machine.
"""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import ray
from ray.exceptions import RayError, RayTaskError

from gradnet.cli.launch.cluster.actors import Line, WorkerActor
from gradnet.cli.launch.cluster.connection import call_actor, in_words, last_line
from gradnet.cli.launch.workers import KILL, OnLine, WorkerExit, WorkerPool
from gradnet.cli.models import LaunchConfig
from gradnet.cli.process import STOP_SIGNALS
from gradnet.errors import ConfigError
from gradnet.transport import loop

log = logging.getLogger("gradnet.launch")

_QUIET_SECONDS = 10.0  # A longer wait for a node is logged.
_OnLines = Callable[[list[Line]], Awaitable[None]]
# By default a dying actor kills the reaper, which then can't kill the worker's descendants.
_SPARE_THE_REAPER = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}


class _Slot:
    """The actor that holds one worker's resources, through all of that worker's restarts."""

    def __init__(self, name: str, config: LaunchConfig) -> None:
        self.name = name
        self._config = config
        self._node: str | None = None
        self.actor: Any = (
            ray.remote(WorkerActor)
            .options(
                num_cpus=config.cpus_per_worker,
                num_gpus=config.gpus_per_worker,
                resources=config.resources_per_worker,
                scheduling_strategy="SPREAD",
                max_restarts=-1,
                runtime_env=_SPARE_THE_REAPER,
            )
            .remote()
        )

    async def wait_until_placed(self) -> None:
        """Wait until the actor is on a node. Raises `TimeoutError` or `RayError`."""
        demand, seconds = in_words(self._config.demand), self._config.placement_timeout
        waiting = f"{self.name} waits up to {seconds:g} s for Ray to place it with {demand}"
        notice = asyncio.get_running_loop().call_later(_QUIET_SECONDS, log.warning, "%s", waiting)
        try:
            async with asyncio.timeout(seconds):
                node = await call_actor(self.actor.node.remote)
        finally:
            notice.cancel()
        if node != self._node:
            log.info("%s is on node %s", self.name, node)
        self._node = node

    def no_room_reason(self) -> str:
        demand, seconds = in_words(self._config.demand), self._config.placement_timeout
        return f"found no node with {demand} free within {seconds:g} s (--placement-timeout)"


class _RayWorker:
    """One run of the command, which begins with a wait for Ray to place the slot's actor."""

    def __init__(self, slot: _Slot) -> None:
        self._slot = slot
        self._signals: asyncio.Queue[int] = asyncio.Queue()
        self._placement = asyncio.create_task(slot.wait_until_placed())

    def send_signal(self, number: int) -> None:
        self._signals.put_nowait(number)
        if number == KILL or number in STOP_SIGNALS:
            self._placement.cancel()

    async def run(
        self, command: Sequence[str], variables: Mapping[str, str], on_lines: _OnLines
    ) -> WorkerExit:
        name, actor = self._slot.name, self._slot.actor
        try:
            await self._placement
        except asyncio.CancelledError:  # The worker was stopped before it had a node.
            return WorkerExit(name, -signal.SIGTERM)
        except TimeoutError:
            return WorkerExit(name, 1, self._slot.no_room_reason(), final=True)
        except Exception as error:
            return WorkerExit(name, 1, f"can't be placed: {last_line(error)}", final=True)
        ended = forwarder = None
        try:
            await actor.start.remote(name, command, variables, os.getcwd(), sys.executable)
            forwarder = asyncio.create_task(self._forward_signals())
            while isinstance(answer := await actor.read.remote(), list):
                await on_lines(answer)
            ended = answer
        except RayError as error:
            if isinstance(error, RayTaskError):
                ended = WorkerExit(name, 1, f"can't be started: {last_line(error)}")
        finally:
            await loop.cancel(forwarder)
        return ended or WorkerExit(name, 1, "was lost with its node or its Ray actor")

    async def _forward_signals(self) -> None:
        """Make one call at a time, since Ray may reorder the calls to an async actor."""
        while True:
            number = await self._signals.get()
            with contextlib.suppress(RayError):  # `run` notices the lost actor, and reports it.
                await self._slot.actor.send_signal.remote(number)


class RayWorkers(WorkerPool):
    def __init__(self, config: LaunchConfig, on_line: OnLine) -> None:
        super().__init__(on_line)
        self._config = config
        self._output_lock = asyncio.Lock()
        self._slots: dict[str, _Slot] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}

    @contextlib.asynccontextmanager
    async def placed(self, names: list[str]) -> AsyncIterator[Self]:
        """Place every worker's actor first, so that no worker starts unless all can."""
        try:
            self._slots = {name: _Slot(name, self._config) for name in names}
        except ValueError as error:
            raise ConfigError(f"Ray refuses {in_words(self._config.demand)}: {error}") from None
        try:
            await loop.together(*map(_first_placement, self._slots.values()))
            yield self
        finally:
            await loop.cancel(*self._watchers.values())
            self.running.clear()
            self._release_unused()

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        worker = self.running[name] = _RayWorker(self._slots[name])
        run = partial(worker.run, command, environment, partial(self._pass_on, name))
        self._watchers[name] = asyncio.create_task(self._watch(name, run))

    async def next_exit(self) -> WorkerExit:
        self._release_unused()
        return await super().next_exit()

    def _release_unused(self) -> None:
        """Give back the resources of the workers that were not started again."""
        for name in self._slots.keys() - self.running.keys():
            ray.kill(self._slots.pop(name).actor)

    async def _watch(self, name: str, run: Callable[[], Awaitable[WorkerExit]]) -> None:
        try:
            ended = await run()
        except Exception:
            log.exception("internal error")
            ended = WorkerExit(name, 1, "was lost by an internal error", final=True)
        self._exits.put_nowait(ended)

    async def _pass_on(self, name: str, lines: list[Line]) -> None:
        def write() -> None:
            for line, is_stderr in lines:
                with contextlib.suppress(OSError):
                    self._on_line(name, line, is_stderr)

        async with self._output_lock:  # On a thread, so that a slow reader can't delay signals.
            await asyncio.to_thread(write)


async def _first_placement(slot: _Slot) -> None:
    try:
        await slot.wait_until_placed()
    except TimeoutError:
        raise ConfigError(f"{slot.name} {slot.no_room_reason()}") from None
    except RayError as error:
        raise ConfigError(
            f"{slot.name} can't be placed: {last_line(error)}. Every node needs this version of "
            "gradnet, in the Python that runs Ray"
        ) from None
