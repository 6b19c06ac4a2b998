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
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Self

import ray
from ray.exceptions import RayError, RayTaskError

from gradnet.cli.launch.cluster.actors import Line, WorkerActor
from gradnet.cli.launch.cluster.connection import amounts, gist, once_back
from gradnet.cli.launch.workers import Exit, OnLine
from gradnet.cli.models import LaunchConfig
from gradnet.cli.process import STOP_SIGNALS
from gradnet.errors import ConfigError
from gradnet.transport import loop

log = logging.getLogger("gradnet.launch")

_QUIET_SECONDS = 10.0  # A longer wait for room is told.
_KILL = 0
# Else a dying actor kills the reaper, before that can kill what the worker has started.
_SPARE_KEEPER = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}


class _Place:
    """The actor of one worker, over all that worker's restarts."""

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
                runtime_env=_SPARE_KEEPER,
            )
            .remote()
        )

    async def found(self) -> None:
        """Wait until the actor is on a node. Raises `TimeoutError` or `RayError`."""
        seconds = self._config.placement_timeout
        notice = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._tell_of_wait)
        try:
            async with asyncio.timeout(seconds):
                node = await once_back(self.actor.node.remote)
        finally:
            notice.cancel()
        if node != self._node:
            log.info("%s is on node %s", self.name, node)
        self._node = node

    def no_room(self) -> str:
        demand, seconds = amounts(self._config.demand), self._config.placement_timeout
        return f"found no node with {demand} free within {seconds:g} s (--placement-timeout)"

    def _tell_of_wait(self) -> None:
        demand, seconds = amounts(self._config.demand), self._config.placement_timeout
        log.warning("%s waits up to %g s for Ray to place it with %s", self.name, seconds, demand)


class _Worker:
    """One run of the command."""

    def __init__(self, place: _Place) -> None:
        self._place = place
        self._orders: asyncio.Queue[int] = asyncio.Queue()
        self._stopped = asyncio.Event()

    def send_signal(self, number: int) -> None:
        self._orders.put_nowait(number)
        if number == _KILL or number in STOP_SIGNALS:
            self._stopped.set()

    def kill(self) -> None:
        self.send_signal(_KILL)

    async def run(
        self, command: Sequence[str], variables: Mapping[str, str]
    ) -> AsyncIterator[list[Line] | Exit]:
        """Its lines as they come, and at last its exit."""
        name, actor = self._place.name, self._place.actor
        if ended := await self._find_room():
            yield ended
            return
        orders = None
        news = None
        try:
            await actor.start.remote(name, command, variables, os.getcwd(), sys.executable)
            orders = asyncio.create_task(self._pass_orders())
            while isinstance(news := await actor.read.remote(), list):
                yield news
        except RayTaskError as error:
            news = Exit(name, 1, f"can't be started: {gist(error)}")
        except RayError:
            news = None
        finally:
            await loop.cancel(orders)
        yield news or Exit(name, 1, "was lost with its node or its Ray actor")

    async def _find_room(self) -> Exit | None:
        name = self._place.name
        found = asyncio.create_task(self._place.found())
        stopped = asyncio.create_task(self._stopped.wait())
        try:
            await asyncio.wait([found, stopped], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await loop.cancel(found, stopped)
        if found.cancelled() or not stopped.cancelled():
            return Exit(name, -signal.SIGTERM)
        if isinstance(error := found.exception(), TimeoutError):
            return Exit(name, 1, self._place.no_room(), final=True)
        return Exit(name, 1, f"can't be placed: {gist(error)}", final=True) if error else None

    async def _pass_orders(self) -> None:
        """One at a time, as Ray keeps no order among calls to such an actor."""
        actor = self._place.actor
        while True:
            number = await self._orders.get()
            with contextlib.suppress(RayError):  # Reading its output fails as well.
                await (actor.kill.remote() if number == _KILL else actor.send_signal.remote(number))


class RayWorkers:
    """A `Crew`. `on_line` is called from other threads, one call at a time."""

    def __init__(self, config: LaunchConfig, on_line: OnLine) -> None:
        self.running: dict[str, _Worker] = {}
        self._config = config
        self._on_line = on_line
        self._passing_on = asyncio.Lock()
        self._places: dict[str, _Place] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._exits: asyncio.Queue[Exit] = asyncio.Queue()

    @contextlib.asynccontextmanager
    async def placed(self, names: list[str]) -> AsyncIterator[Self]:
        """Find room for all, so that none starts unless all can."""
        try:
            self._places = {name: _Place(name, self._config) for name in names}
        except ValueError as error:
            raise ConfigError(f"Ray refuses {amounts(self._config.demand)}: {error}") from None
        try:
            await loop.together(*map(_first_placement, self._places.values()))
            yield self
        finally:
            await loop.cancel(*self._watchers.values())
            self.running.clear()
            self._release()

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        worker = self.running[name] = _Worker(self._places[name])
        watch = self._watch(name, worker.run(command, environment))
        self._watchers[name] = asyncio.create_task(watch)

    async def next_exit(self) -> Exit:
        """Wait until a worker has ended and its output has been passed on."""
        self._release()
        ended = await self._exits.get()
        del self.running[ended.name]
        return ended

    def send_signal(self, number: int) -> None:
        for worker in self.running.values():
            worker.send_signal(number)

    def kill(self) -> None:
        self.send_signal(_KILL)

    def _release(self) -> None:
        """Give back the resources of the workers that were not started again."""
        for name in self._places.keys() - self.running.keys():
            ray.kill(self._places.pop(name).actor)

    async def _watch(self, name: str, news: AsyncIterator[list[Line] | Exit]) -> None:
        ended = Exit(name, 1, "was lost by an internal error", final=True)
        try:
            async for item in news:
                if isinstance(item, Exit):
                    ended = item
                    continue
                async with self._passing_on:  # A slow reader must not hold up signals.
                    await asyncio.to_thread(self._pass_on, name, item)
        except Exception:
            log.exception("internal error")
        self._exits.put_nowait(ended)

    def _pass_on(self, name: str, lines: list[Line]) -> None:
        for line, is_stderr in lines:
            with contextlib.suppress(OSError):
                self._on_line(name, line, is_stderr)


async def _first_placement(place: _Place) -> None:
    try:
        await place.found()
    except TimeoutError:
        raise ConfigError(f"{place.name} {place.no_room()}") from None
    except RayError as error:
        raise ConfigError(
            f"{place.name} can't be placed: {gist(error)}. Every node needs this version of "
            "gradnet, in the Python that runs Ray"
        ) from None
