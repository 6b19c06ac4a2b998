"""Joins a Ray cluster as a driver, within a bounded time, and checks that the workers fit."""

import asyncio
import atexit
import contextlib
import logging
import os
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import ActorUnavailableError

from gradnet.cli.models import LaunchConfig
from gradnet.errors import ConfigError, UnreachableError
from gradnet.settings.values import Address, is_loopback
from gradnet.transport.failures import cause_of

_CONNECT_SECONDS = 10.0  # Unless `connect_timeout` is given.
_HANDSHAKE_SECONDS = 20.0  # What Ray gets on top of `connect_timeout`.


@contextlib.asynccontextmanager
async def connected(config: LaunchConfig) -> AsyncIterator[None]:
    """When this process leaves the block or dies, Ray ends all the actors that it has started."""
    seconds = config.connect_timeout or _CONNECT_SECONDS
    if isinstance(config.ray, Address):
        await _wait_for_port(config.ray, seconds)
    await _init_ray(str(config.ray), seconds + _HANDSHAKE_SECONDS)
    try:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        check_reachable(config, [node["NodeManagerAddress"] for node in nodes])
        if "placement_timeout" not in config.model_fields_set:
            _check_capacity(config, [node["Resources"] for node in nodes])
        yield
    finally:
        ray.shutdown()


async def call_actor(call: Callable[[], Any]) -> Any:
    """Retry a call while Ray restarts the actor. Ray's own retries would each print a line."""
    while True:
        with contextlib.suppress(ActorUnavailableError):
            return await call()
        await asyncio.sleep(0.2)


def in_words(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items()) or "nothing"


def last_line(error: BaseException) -> str:
    """The last line of one of Ray's errors, which may hold a whole traceback."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1].strip()


async def _wait_for_port(address: Address, seconds: float) -> None:
    """Fail within `seconds` if nothing listens there. `ray.init` would try for many minutes."""
    failure: OSError = TimeoutError()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while True:
                try:
                    _, writer = await asyncio.open_connection(*address)
                except OSError as error:
                    failure = error
                    await asyncio.sleep(0.2)
                else:
                    return writer.close()
    raise UnreachableError(f"no Ray cluster at {address}: {cause_of(failure)}")


async def _init_ray(address: str, seconds: float) -> None:
    """Run `ray.init` on a thread: it can be abandoned there, and installs no signal handlers."""
    outcome: Future[None] = Future()
    outcome.set_running_or_notify_cancel()

    def init() -> None:
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # No stack dump on SIGTERM.
    atexit.unregister(ray.shutdown)  # At exit it would wait for an abandoned `ray.init`.
    threading.Thread(target=init, daemon=True).start()
    try:
        await asyncio.wait_for(asyncio.wrap_future(outcome), seconds)
    except TimeoutError:
        raise UnreachableError(
            f"can't join the Ray cluster at {address} within {seconds:g} s; that must be the "
            "port of its head (6379 by default), and this machine one of its nodes"
        ) from None
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise UnreachableError(f"can't join the Ray cluster at {address}: {cause}") from None


def check_reachable(config: LaunchConfig, addresses: list[str]) -> None:
    """Given a loopback address, a worker on another machine would dial itself."""
    if config.coordinator:
        flag, host = "--coordinator", urlsplit(config.coordinator).hostname or ""
    elif "listen" in config.model_fields_set:
        flag, host = "--listen", config.listen.host
    else:
        return
    if is_loopback(host) and len({a for a in addresses if not is_loopback(a)}) > 1:
        raise ConfigError(f"{flag} names {host}, which the cluster's other nodes can't reach")


def _check_capacity(config: LaunchConfig, nodes: list[dict[str, float]]) -> None:
    if not (demand := config.demand):
        return
    room = sum(
        min(int(node.get(name, 0) / amount + 1e-6) for name, amount in demand.items())
        for node in nodes
    )
    if room < config.workers:
        total = {name: sum(node.get(name, 0) for node in nodes) for name in demand}
        raise ConfigError(
            f"the Ray cluster can hold {room} of {config.workers} workers of "
            f"{in_words(demand)}: it has {in_words(total)} on {len(nodes)} node"
            f"{'s' * (len(nodes) > 1)}. Ask for less, or give --placement-timeout to wait for it "
            "to grow"
        )
