"""`gradnet demo`."""

import asyncio
import logging
import os
import re
from collections.abc import Callable

from rich.console import Console

from gradnet.cli.launch.own_coordinator import LocalCoordinator
from gradnet.cli.launch.supervisor import Supervisor
from gradnet.cli.launch.workers import KILL, LocalWorkers
from gradnet.cli.models import LaunchConfig
from gradnet.cli.parser import Parser
from gradnet.cli.progress import ProgressDisplay
from gradnet.cli.tables import peers_table, stats_table
from gradnet.coordinator.daemon import Coordinator
from gradnet.errors import GradnetError
from gradnet.settings.base import ENV_PREFIX
from gradnet.transport import loop
from gradnet.transport.user_folder import HOME_VARIABLE

EPOCHS = 24
CONFIG = LaunchConfig(workers=4, start_peers=4, epochs=EPOCHS, lr=0.003)
VICTIM = "worker-3"
_KILL_AT_EPOCH = 4
_PAUSE_AT_EPOCH = 10  # If the victim is not back by then.
_LAST_LINE = re.compile(r"finished at .* held-out accuracy (\S+), .* model hash (\w+)")


def main(parser: Parser, arguments: list[str]) -> int:
    parser.parse(arguments)
    logging.getLogger("gradnet").setLevel(logging.CRITICAL)  # The demo prints its own account.
    for variable in os.environ.keys() - {HOME_VARIABLE}:
        if variable.startswith(ENV_PREFIX):  # Settings for the user's own runs.
            del os.environ[variable]
    return loop.run(_demo(Console(markup=False, highlight=False, soft_wrap=True)))


async def _demo(console: Console) -> int:
    last_lines: dict[str, str] = {}
    console.print(
        "Training on 1,797 handwritten digits (E. Alpaydin and C. Kaynak, UCI, CC BY 4.0)."
    )
    async with LocalCoordinator(CONFIG) as coordinator:
        url = coordinator.endpoint.url
        console.print(f"A coordinator at {url}, and {CONFIG.workers} worker processes.")
        with (
            LocalWorkers(lambda name, line, _: _keep_last_line(last_lines, name, line)) as workers,
            ProgressDisplay(console, seconds_between_lines=1) as progress,
        ):
            supervisor = Supervisor(CONFIG, workers, coordinator, command=[])
            watcher = asyncio.create_task(_watch(coordinator, workers, progress, console))
            try:
                status = await supervisor.run([f"worker-{n + 1}" for n in range(CONFIG.workers)])
            finally:
                await loop.cancel(watcher)
        if failure := supervisor.failure:
            raise GradnetError(f"{failure}: {last_lines.get(failure.name, '')}")
        if status:
            return status
        console.print("", stats_table(coordinator.stats()), "")
        console.print(peers_table(coordinator.peers()), "")
    _compare_models(console, last_lines)
    return 0


async def _watch(
    coordinator: Coordinator, workers: LocalWorkers, progress: ProgressDisplay, console: Console
) -> None:
    """Show the progress, kill the victim early on, and wait until it has rejoined."""

    async def until(condition: Callable[[], object]) -> None:
        while not condition():
            await asyncio.sleep(0.01)
            if last := coordinator.last_step():
                text = f"step {last.step}, epoch {epoch()} of {EPOCHS}"
                text += f", loss {last.scalars.get('loss', 0):.4f}, {len(last.peers)} workers"
                progress.update(epoch() / EPOCHS, text)

    def epoch() -> int:
        return coordinator.stats().epoch or 0

    def victim() -> str:
        return next(peer.state for peer in coordinator.peers() if peer.name == VICTIM)

    await until(lambda: epoch() >= _KILL_AT_EPOCH)
    if VICTIM not in workers.running:  # The victim has failed, or the demo is being stopped.
        return
    console.print(f"Killing {VICTIM} at step {coordinator.stats().step}. The others carry on.")
    workers.running[VICTIM].send_signal(KILL)
    await until(lambda: coordinator.stats().lost_peers)
    console.print(f"Starting {VICTIM} again, with nothing but its name.")
    await until(lambda: victim() != "lost" or epoch() >= _PAUSE_AT_EPOCH)
    if victim() == "lost":
        console.print("The others pause for it, or they would finish before Python has started.")
        coordinator.wait_for_start_peers()
    await until(lambda: victim() == "active")
    console.print(
        f"{VICTIM} has the group's state, and is back at step {coordinator.stats().step}."
    )
    await until(lambda: epoch() >= EPOCHS)


def _keep_last_line(last_lines: dict[str, str], name: str, line: str) -> None:
    if not _LAST_LINE.fullmatch(last_lines.get(name, "")):  # Log lines may follow the score.
        last_lines[name] = line


def _compare_models(console: Console, last_lines: dict[str, str]) -> None:
    scores = {name: m for name, line in last_lines.items() if (m := _LAST_LINE.fullmatch(line))}
    for name, score in sorted(scores.items()):
        console.print(f"{name}: model hash {score[2]}")
    if len(scores) < CONFIG.workers or len({score[0] for score in scores.values()}) != 1:
        raise GradnetError("the workers ended with different models")
    accuracy = next(iter(scores.values()))[1]
    console.print(f"All {len(scores)} hold the same model. Held-out accuracy: {accuracy}")
