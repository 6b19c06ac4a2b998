"""Launch's own coordinator on a Ray cluster.

It is pinned to the node on which launch runs. So its address and its files stay valid over a
restart, and the run hangs on one node and not on two: Ray ends a job whose driver is lost.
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
from gradnet.cli.launch.cluster.connection import gist, once_back
from gradnet.cli.launch.supervisor import GRACE_SECONDS, Contact
from gradnet.cli.models import LaunchConfig
from gradnet.errors import GradnetError
from gradnet.monitor.reports import PeerReport
from gradnet.settings.models import CoordinatorConfig
from gradnet.settings.values import EVERY_INTERFACE, Address
from gradnet.transport import loop

log = logging.getLogger("gradnet.launch")

T = TypeVar("T")

_START_SECONDS = 120.0
_NOT_NICE = {"env_vars": {"RAY_worker_niceness": "0"}}  # Every peer waits for this process.


class RayCoordinator:
    """An `OwnCoordinator`."""

    contact: Contact

    def __init__(self, config: LaunchConfig) -> None:
        self._max_restarts = config.max_restarts
        self._node: str = ray.util.get_node_ip_address()
        values = {key: getattr(config, key) for key in CoordinatorConfig.model_fields}
        if "listen" not in config.model_fields_set:
            values["listen"] = Address(self._node, 0)
        # The tokens have been read, and the actor has another directory.
        values |= {"token_file": None, "monitor_token_file": None}
        values |= {key: path.absolute() for key, path in values.items() if isinstance(path, Path)}
        given = config.model_fields_set & values.keys()
        self._config = CoordinatorConfig.model_construct(given, **values)
        self._expected: tuple[int, bool] | None = None
        self._news = asyncio.Event()
        self._stopping = False

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[Self]:
        """Leaving the block raises why it has failed, if it has."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._actor: Any = (
            ray.remote(CoordinatorActor)
            .options(
                num_cpus=0,
                scheduling_strategy=here,
                max_restarts=self._max_restarts,
                runtime_env=_NOT_NICE,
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
            teller = asyncio.create_task(self._tell_expected())
            try:
                yield self
            finally:
                self._stopping = True
                self._actor.stop.remote()
                await asyncio.wait([self._follower], timeout=GRACE_SECONDS)
                await loop.cancel(self._follower, teller)
                if not self._follower.cancelled():
                    self._follower.result()

    @property
    def failed(self) -> bool:
        return self._follower.done()

    def expect(self, start_peers: int, only_if_founding: bool) -> None:
        self._expected = start_peers, only_if_founding
        self._news.set()

    async def waiting(self) -> bool:
        return await _answer(self._actor.waiting.remote(), False)

    async def peers(self) -> list[PeerReport]:
        return await _answer(self._actor.peers.remote(), [])

    async def _start(self) -> None:
        level = logging.getLogger("gradnet").getEffectiveLevel()
        start = partial(self._actor.start.remote, self._config, level)
        try:
            async with asyncio.timeout(_START_SECONDS):
                contact: Contact = await once_back(start)
        except TimeoutError:
            raise GradnetError(
                f"Ray has not started the coordinator within {_START_SECONDS:g} s"
            ) from None
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, GradnetError):
                raise error.cause from None
            raise GradnetError(f"Ray can't start the coordinator: {gist(error)}") from None
        url, host = urlsplit(contact.url), self._config.listen.host
        port = url.port or 0
        reached = Address(self._node if host in EVERY_INTERFACE else host, port)
        self.contact = contact._replace(workers_url=f"{url.scheme}://{reached}")
        self._config = self._config.model_copy(update={"listen": Address(host, port)})
        self._news.set()

    async def _follow(self) -> None:
        """Pass on its log, and have it serve again each time that Ray has restarted it."""
        restarts = 0
        while (news := await _answer(self._actor.read.remote(), None)) != []:
            if isinstance(news, GradnetError):
                raise news
            if news:
                for record in news:
                    logging.getLogger(record.name).handle(record)
            elif self._stopping:
                return
            elif (restarts := restarts + 1) > self._max_restarts:
                limit = f"--max-restarts is {self._max_restarts}"
                raise GradnetError(f"the coordinator died, and {limit}")
            else:
                log.warning("the coordinator died; restart %d of %d", restarts, self._max_restarts)
                await self._start()

    async def _tell_expected(self) -> None:
        """One call at a time, so that the last word stands."""
        while True:
            await self._news.wait()
            self._news.clear()
            if self._expected:
                await _answer(self._actor.expect.remote(*self._expected), None)


async def _answer(call: Any, otherwise: T) -> T | Any:
    try:
        return await call
    except RayError:
        return otherwise
