"""`gradnet launch`."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import sys

from gradnet.cli.models import LaunchConfig
from gradnet.cli.options import as_text, flag_of, load
from gradnet.cli.parser import Parser
from gradnet.cli.process import STOP_SIGNALS, log_to_stderr, on_signals
from gradnet.cli.workers import Workers, worker_environment
from gradnet.config import ClientConfig, CoordinatorConfig
from gradnet.coordinator.daemon import Coordinator
from gradnet.errors import ConfigError
from gradnet.peer.arguments import made_up_name
from gradnet.settings import ENV_PREFIX
from gradnet.train.config import JobConfig
from gradnet.transport import loop
from gradnet.transport.client import get_json

log = logging.getLogger("gradnet.launch")

GRACE_SECONDS = 10.0
"""How long workers get to end after a stop signal. A second signal kills them at once."""

_OTHER_SIGNALS = [getattr(signal, n) for n in ("SIGUSR1", "SIGUSR2") if hasattr(signal, n)]


def main(parser: Parser, arguments: list[str]) -> int:
    parser.usage = "%(prog)s -n N [settings] [-- COMMAND ...]"
    parser.stray_hint = "put -- before the workers' command"
    split = arguments.index("--") if "--" in arguments else len(arguments)
    config, origins, _ = load(parser, LaunchConfig, arguments[:split])
    command = arguments[split + 1 :]
    if split < len(arguments) and not command:
        parser.error("expected a COMMAND after --")
    _refuse_unused(config, origins, bool(command))
    if "start_peers" not in origins:
        config = config.model_copy(update={"start_peers": config.workers})
    if _cut_off(config) and config.workers < (needed := max(config.min_peers, config.start_peers)):
        raise ConfigError(
            f"a step needs {needed} peers, but -n is {config.workers}; "
            "to let others join, give the coordinator a port with --listen"
        )
    if command and not shutil.which(command[0]):
        why = "it is not executable" if os.path.exists(command[0]) else "no such command"
        raise ConfigError(f"can't run {command[0]}: {why}")
    log_to_stderr("[launch] %(message)s")
    return loop.run(_launch(config, command or builtin_command(config)))


def builtin_command(config: JobConfig) -> list[str]:
    """The command line of a built-in worker with these settings."""
    command = [sys.executable, "-m", "gradnet", "peer"]
    for key in JobConfig.model_fields.keys() & config.model_fields_set:
        value = getattr(config, key)
        if isinstance(value, bool):
            command.append(flag_of(key if value else f"no_{key}"))
        else:
            command.append(f"{flag_of(key)}={as_text(value)}")
    return command


def environment_for(config: LaunchConfig, url: str) -> dict[str, str]:
    """The variables with which workers find the run."""
    environment = worker_environment(config.workers)
    for meant_for_launch in ("LISTEN", "CONFIG"):
        environment.pop(ENV_PREFIX + meant_for_launch, None)
    environment[f"{ENV_PREFIX}COORDINATOR"] = url
    if "connect_timeout" in config.model_fields_set:
        environment[f"{ENV_PREFIX}CONNECT_TIMEOUT"] = str(config.connect_timeout)
    if config.token:
        environment[f"{ENV_PREFIX}TOKEN"] = config.token
    return environment


def _refuse_unused(config: LaunchConfig, origins: dict[str, str], own_command: bool) -> None:
    for key, origin in origins.items():
        if origin.startswith(ENV_PREFIX) or key in ClientConfig.model_fields:
            continue
        if own_command and key in JobConfig.model_fields:
            raise ConfigError(f"{origin} is for the built-in trainer, not for your own COMMAND")
        if config.coordinator and key in CoordinatorConfig.model_fields:
            raise ConfigError(
                f"{origin} is for an embedded coordinator, not for {config.coordinator}"
            )


def _cut_off(config: LaunchConfig) -> bool:
    """Whether the run can have no peers but the workers."""
    return not config.coordinator and "listen" not in config.model_fields_set


async def _launch(config: LaunchConfig, command: list[str]) -> int:
    async with contextlib.AsyncExitStack() as stack:
        coordinator = None
        if config.coordinator:
            url, prefix = config.coordinator, made_up_name()  # Other hosts launch workers too.
            client = ClientConfig(coordinator=url, token=config.token)
            await get_json(client, "/stats", config.connect_timeout, retry=True)
        else:
            coordinator = await stack.enter_async_context(Coordinator(config))
            url, prefix = coordinator.server.local_url, "worker"
            log.info("listening on %s", coordinator.server.url)
        workers = stack.enter_context(Workers(_print_prefixed))
        supervisor = _Supervisor(config, workers, coordinator)
        for number in range(1, config.workers + 1):
            workers.start(f"{prefix}-{number}", command, environment_for(config, url))
        return await supervisor.run()


class _Supervisor:
    """Sees the workers to their end. One that fails doesn't stop the others."""

    def __init__(self, config: LaunchConfig, workers: Workers, coordinator: Coordinator | None):
        self._config = config
        self._workers = workers
        self._coordinator = coordinator
        self._status = 0
        self._stopping = False
        on_signals(STOP_SIGNALS, self._on_stop_signal)
        on_signals(_OTHER_SIGNALS, workers.send_signal)

    async def run(self) -> int:
        watchdog = asyncio.create_task(self._stop_if_stuck())
        while self._workers.running:
            ended = await self._workers.next_exit()
            if ended.status and not self._stopping:
                log.error("%s", ended)
                self._status = self._status or (ended.status if ended.status > 0 else 1)
            self._expect_fewer()
        await loop.cancel(watchdog)
        return self._status

    def _expect_fewer(self) -> None:
        """The first step must not wait for a worker that has ended."""
        if self._coordinator:
            wanted = self._config.start_peers
            from_elsewhere = max(0, wanted - self._config.workers)
            possible = len(self._workers.running) + from_elsewhere
            self._coordinator.machine.run.start_peers = min(wanted, possible)

    async def _stop_if_stuck(self) -> None:
        while self._coordinator and _cut_off(self._config) and not self._stopping:
            left, needed = len(self._workers.running), self._config.min_peers
            if 0 < left < needed and self._coordinator.stats().waiting:
                log.error("the run can't go on: min_peers is %d, with %d left", needed, left)
                self._status = self._status or 1
                self._stop(signal.SIGTERM)
            await asyncio.sleep(0.2)

    def _on_stop_signal(self, number: int) -> None:
        self._status = 128 + number
        if self._stopping:
            self._workers.kill()
        else:
            self._stop(number)

    def _stop(self, number: int) -> None:
        self._stopping = True
        self._workers.send_signal(number)
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._workers.kill)


def _print_prefixed(name: str, line: str, is_stderr: bool) -> None:
    stream = sys.stderr if is_stderr else sys.stdout
    stream.buffer.write(f"[{name}] {line}\n".encode(stream.encoding, errors="replace"))
    stream.buffer.flush()
