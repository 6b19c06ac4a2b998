"""`gradnet launch`."""

import contextlib
import importlib.util
import logging
import os
import secrets
import shutil

from rich.console import Console

from gradnet.cli.launch.cluster.config import ClusterConfig
from gradnet.cli.launch.output import Output
from gradnet.cli.launch.supervisor import Embedded, OwnCoordinator, Supervisor
from gradnet.cli.launch.worker_env import builtin_command, environment_for
from gradnet.cli.launch.workers import Crew, OnLine, Workers
from gradnet.cli.models import LaunchConfig
from gradnet.cli.options import load
from gradnet.cli.parser import Parser
from gradnet.cli.process import allow_many_files
from gradnet.cli.progress import ProgressDisplay
from gradnet.coordinator.daemon import Coordinator
from gradnet.errors import ConfigError
from gradnet.logs import log_as_command
from gradnet.peer.arguments import made_up_name
from gradnet.settings.base import ENV_PREFIX
from gradnet.settings.models import ClientConfig, CoordinatorConfig, LogConfig
from gradnet.settings.values import is_loopback
from gradnet.train.config import JobConfig
from gradnet.transport import loop
from gradnet.transport.client import get_json

log = logging.getLogger("gradnet.launch")

_BAR_SECONDS = 0.1


def main(parser: Parser, arguments: list[str]) -> int:
    parser.usage = "%(prog)s -n N [SETTINGS] [-- COMMAND ...]"
    parser.description = (
        f"{parser.description} Without --coordinator, launch runs a coordinator of its own, and "
        "takes its settings. Without a COMMAND, it takes those of the built-in trainer."
    )
    parser.stray_hint = "put -- before the workers' command"
    split = arguments.index("--") if "--" in arguments else len(arguments)
    config, origins, _ = load(parser, LaunchConfig, arguments[:split])
    command = arguments[split + 1 :]
    if split < len(arguments) and not command:
        parser.error("expected a COMMAND after --")
    _refuse_unused(config, origins, bool(command))
    by_count = {"start_peers": config.workers, "max_peers": max(config.max_peers, config.workers)}
    config = config.model_copy(update={k: n for k, n in by_count.items() if k not in origins})
    if config.cut_off and config.workers < (needed := max(config.min_peers, config.start_peers)):
        raise ConfigError(
            f"a step needs {needed} peers, but -n is {config.workers}; "
            "to let others join, give the coordinator a port with --listen"
        )
    if config.tls_client_ca and not config.tls_cert:
        raise ConfigError("with tls_client_ca the workers need a certificate of that CA: tls_cert")
    if config.ray:
        config = _for_ray(config)
    elif command and not shutil.which(command[0]):
        why = "it is not executable" if os.path.exists(command[0]) else "no such command"
        raise ConfigError(f"can't run {command[0]}: {why}")
    log_as_command(config, "[launch] %(message)s")
    allow_many_files()
    output = Output(config)
    with output.said_for_all(logging.getLogger("gradnet.data")):
        if not command and not _prepare(config):
            return 0
    return loop.run(_launch(config, command, output))


def _refuse_unused(config: LaunchConfig, origins: dict[str, str], own_command: bool) -> None:
    for key, origin in origins.items():
        if origin.startswith(ENV_PREFIX):  # It may be meant for another command.
            continue
        if not config.coordinator and key in ("tls_ca", "tls_fingerprint"):
            raise ConfigError(f"{origin} needs --coordinator, whose certificate it is to check")
        if key in ClientConfig.model_fields | LogConfig.model_fields:
            continue
        if not config.ray and key in ClusterConfig.model_fields:
            raise ConfigError(f"{origin} needs --ray, the cluster's address")
        if own_command and key in JobConfig.model_fields:
            raise ConfigError(f"{origin} is for the built-in trainer, not for your own COMMAND")
        if config.coordinator and key in CoordinatorConfig.model_fields:
            raise ConfigError(
                f"{origin} is for a coordinator that launch runs, not for {config.coordinator}"
            )


def _for_ray(config: LaunchConfig) -> LaunchConfig:
    """There the coordinator listens beyond loopback, so it needs a token."""
    if not importlib.util.find_spec("ray"):
        raise ConfigError(
            "--ray needs gradnet's ray extra; in a clone of gradnet, run: pip install '.[ray]'"
        )
    if config.ray == "auto" and "://" in os.environ.get("RAY_ADDRESS", ""):
        raise ConfigError("--ray auto would follow RAY_ADDRESS, a URL; give the head's HOST:PORT")
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # It would upload this directory.
    invites = config.listen.port and (config.advertise or not is_loopback(config.listen.host))
    if invites or config.coordinator or config.token or config.tls_client_ca or config.insecure:
        return config
    return config.model_copy(update={"token": secrets.token_urlsafe(32)})


def _prepare(config: LaunchConfig) -> bool:
    """Meet a built-in worker's mistakes once, and not N times. False if the job is finished."""
    from gradnet.cli.peer import report_finished  # Other commands needn't wait for the trainer.
    from gradnet.train.job import Job
    from gradnet.train.work import Work

    if config.data and config.data.exists() and not (config.data.is_file() or config.data.is_dir()):
        raise ConfigError(f"each worker reads {config.data}, so it must be a file and not a pipe")
    job = Job(Work.load(config), "launch")
    if job.finished:
        report_finished(job)
        return False
    if config.cut_off:
        job.rehearse()
    return True


async def _launch(config: LaunchConfig, command: list[str], output: Output) -> int:
    builtin = not command
    async with contextlib.AsyncExitStack() as stack:
        prefix = "worker"
        if config.coordinator:
            prefix = made_up_name()  # Other hosts launch workers too.
            await get_json(config.client, "/stats", config.connect_timeout, retry=True)
        names = [f"{prefix}-{number}" for number in range(1, config.workers + 1)]
        if config.ray:
            from gradnet.cli.launch.cluster.connection import connected  # It imports Ray.

            await stack.enter_async_context(connected(config))
        coordinator = None if config.coordinator else await _own_coordinator(config, stack)
        if contact := coordinator.contact if coordinator else None:
            log.info("listening on %s", contact.url)
            if contact.fingerprint:
                log.info("fingerprint %s", contact.fingerprint)
            if contact.invitation:  # A secret, so it stays out of the log.
                print(f"invitation {contact.invitation.text()}", flush=True)
        if builtin and (console := Console()).is_terminal:
            output.bar = stack.enter_context(ProgressDisplay(console))
            config = config.model_copy(update={"progress_interval": _BAR_SECONDS})
        workers = await _crew(config, names, output, stack)
        environment = environment_for(config, contact, builtin)

        def start(name: str) -> None:
            workers.start(name, command or builtin_command(config), environment)

        status = await Supervisor(config, workers, coordinator, start, builtin).run(names)
        if status and isinstance(coordinator, Embedded):  # It was stopped, or it failed.
            coordinator.expect_restart()
        return status


async def _own_coordinator(
    config: LaunchConfig, stack: contextlib.AsyncExitStack
) -> OwnCoordinator:
    if config.ray:
        from gradnet.cli.launch.cluster.coordinator import RayCoordinator

        return await stack.enter_async_context(RayCoordinator(config).serving())
    return Embedded(await stack.enter_async_context(Coordinator(config)))


async def _crew(
    config: LaunchConfig, names: list[str], on_line: OnLine, stack: contextlib.AsyncExitStack
) -> Crew:
    if config.ray:
        from gradnet.cli.launch.cluster.workers import RayWorkers

        return await stack.enter_async_context(RayWorkers(config, on_line).placed(names))
    return stack.enter_context(Workers(on_line))
