"""Launch's own coordinator on a Ray cluster.

It is pinned to launch's node, so its address and files survive a restart. That also makes the run
depend on one node instead of two, since Ray ends a job whose driver is lost anyway.
"""

import asyncio
import contextlib
import logging
import tempfile
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gradnet.cli.launch.cluster.actors import CoordinatorActor
from gradnet.cli.launch.cluster.connection import call_actor, last_line
from gradnet.cli.launch.own_coordinator import Endpoint
from gradnet.cli.launch.supervisor import GRACE_SECONDS
from gradnet.cli.models import LaunchConfig
from gradnet.errors import GradnetError
from gradnet.monitor.reports import PeerReport
from gradnet.settings.models import CoordinatorConfig
from gradnet.settings.values import EVERY_INTERFACE, Address
from gradnet.transport import loop

log = logging.getLogger("gradnet.launch")

T = TypeVar("T")

_START_SECONDS = 120.0
_FULL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}  # Every peer waits for this process.


class RayCoordinator:
    """An `OwnCoordinator` in a Ray actor."""

    endpoint: Endpoint

    def __init__(self, config: LaunchConfig) -> None:
        self._max_restarts = config.max_restarts
        self._node: str = ray.util.get_node_ip_address()
        values = {key: getattr(config, key) for key in CoordinatorConfig.model_fields}
        if "listen" not in config.model_fields_set:
            values["listen"] = Address(self._node, 0)
        # The token files have been read already, and the actor runs in another directory.
        values |= {"token_file": None, "monitor_token_file": None}
        values |= {key: path.absolute() for key, path in values.items() if isinstance(path, Path)}
        given = config.model_fields_set & values.keys()
        self._config = CoordinatorConfig.model_construct(given, **values)
        self._start_peers: tuple[int, bool] | None = None
        self._start_peers_unsent = asyncio.Event()
        self._stopping = False

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[Self]:
        """If the coordinator has failed, leaving the block raises the reason."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._actor: Any = (
            ray.remote(CoordinatorActor)
            .options(
                num_cpus=0,
                scheduling_strategy=here,
                max_restarts=self._max_restarts,
                runtime_env=_FULL_PRIORITY,
            )
            .remote()
        )
        with contextlib.ExitStack() as stack:
            stack.callback(ray.kill, self._actor)
            config = self._config
            if config.tls_self_signed and not (config.tls_cert or config.state_dir):
                # Workers pin the certificate, so a restart must find the same one.
                kept = Path(stack.enter_context(tempfile.TemporaryDirectory()), "tls.pem")
                self._config = config.model_copy(update={"tls_cert": kept})
            await self._start()
            self._follower = asyncio.create_task(self._follow())
            forwarder = asyncio.create_task(self._forward_start_peers())
            try:
                yield self
            finally:
                self._stopping = True
                self._actor.stop.remote()
                await asyncio.wait([self._follower], timeout=GRACE_SECONDS)
                await loop.cancel(self._follower, forwarder)
                if not self._follower.cancelled():
                    self._follower.result()

    @property
    def failed(self) -> bool:
        return self._follower.done()

    def set_start_peers(self, start_peers: int, only_if_founding: bool) -> None:
        self._start_peers = start_peers, only_if_founding
        self._start_peers_unsent.set()

    async def is_step_waiting(self) -> bool:
        return await _result_or(self._actor.is_step_waiting.remote(), False)

    async def fetch_peers(self) -> list[PeerReport]:
        return await _result_or(self._actor.peers.remote(), [])

    async def _start(self) -> None:
        level = logging.getLogger("gradnet").getEffectiveLevel()
        start = partial(self._actor.start.remote, self._config, level)
        try:
            async with asyncio.timeout(_START_SECONDS):
                endpoint: Endpoint = await call_actor(start)
        except TimeoutError:
            raise GradnetError(
                f"Ray has not started the coordinator within {_START_SECONDS:g} s"
            ) from None
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, GradnetError):
                raise error.cause from None
            raise GradnetError(f"Ray can't start the coordinator: {last_line(error)}") from None
        url, host = urlsplit(endpoint.url), self._config.listen.host
        port = url.port or 0
        reached = Address(self._node if host in EVERY_INTERFACE else host, port)
        self.endpoint = endpoint._replace(workers_url=f"{url.scheme}://{reached}")
        self._config = self._config.model_copy(update={"listen": Address(host, port)})
        self._start_peers_unsent.set()

    async def _follow(self) -> None:
        """Pass on the actor's log, and start the coordinator again whenever Ray restarts it."""
        restarts = 0
        while (answer := await _result_or(self._actor.read.remote(), None)) != []:
            if isinstance(answer, GradnetError):
                raise answer
            if answer:
                for record in answer:
                    logging.getLogger(record.name).handle(record)
            elif self._stopping:
                return
            elif (restarts := restarts + 1) > self._max_restarts:
                limit = f"--max-restarts is {self._max_restarts}"
                raise GradnetError(f"the coordinator died, and {limit}")
            else:
                log.warning("the coordinator died; restart %d of %d", restarts, self._max_restarts)
                await self._start()

    async def _forward_start_peers(self) -> None:
        """Make one call at a time, since Ray may reorder calls and the latest value must win."""
        while True:
            await self._start_peers_unsent.wait()
            self._start_peers_unsent.clear()
            if self._start_peers:
                await _result_or(self._actor.set_start_peers.remote(*self._start_peers), None)


async def _result_or(call: Any, otherwise: T) -> T | Any:
    try:
        return await call
    except RayError:
        return otherwise
