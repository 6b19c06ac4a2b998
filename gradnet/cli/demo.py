"""`gradnet demo`."""

import asyncio
import logging
import re

from rich.console import Console

from gradnet.cli.launch import builtin_command, environment_for
from gradnet.cli.models import LaunchConfig
from gradnet.cli.parser import Parser
from gradnet.cli.process import STOP_SIGNALS, on_signals
from gradnet.cli.progress import ProgressDisplay
from gradnet.cli.tables import peers_table, stats_table
from gradnet.cli.workers import Workers
from gradnet.coordinator.daemon import Coordinator
from gradnet.errors import GradnetError
from gradnet.settings import ENV_PREFIX
from gradnet.transport import loop

CONFIG = LaunchConfig(workers=4, start_peers=4, epochs=60, batch_size_per_device=32, lr=0.1)
VICTIM = "worker-3"
_TRAINING_ROWS = 1438
_LAST_LINE = re.compile(r"held-out accuracy (\S+), model hash (\w+)")


def main(parser: Parser, arguments: list[str]) -> int:
    parser.parse(arguments)
    logging.getLogger("gradnet").setLevel(logging.ERROR)  # The tables tell of the lost worker.
    return loop.run(_until_signalled(Console(markup=False, highlight=False, soft_wrap=True)))


async def _until_signalled(console: Console) -> int:
    demo = asyncio.create_task(_demo(console))
    signals: list[int] = []

    def stop(number: int) -> None:
        signals.append(number)
        demo.cancel()

    on_signals(STOP_SIGNALS, stop)
    try:
        await demo
    except asyncio.CancelledError:
        return 128 + signals[0]
    return 0


async def _demo(console: Console) -> None:
    last_lines: dict[str, str] = {}
    console.print(
        "Training on 1,797 handwritten digits (E. Alpaydin and C. Kaynak, UCI, CC BY 4.0)."
    )
    async with Coordinator(CONFIG) as coordinator:
        url = coordinator.server.url
        console.print(f"A coordinator at {url}, and {CONFIG.workers} worker processes.")
        environment = {
            variable: value
            for variable, value in environment_for(CONFIG, url).items()
            if not variable.startswith(ENV_PREFIX) or variable == f"{ENV_PREFIX}COORDINATOR"
        }
        with Workers(lambda name, line, _: last_lines.update({name: line})) as workers:
            for number in range(1, CONFIG.workers + 1):
                workers.start(f"worker-{number}", builtin_command(CONFIG), environment)
            with ProgressDisplay(console, seconds_between_lines=1) as progress:
                watcher = asyncio.create_task(_watch(coordinator, workers, progress, console))
                try:
                    while workers.running:
                        ended = await workers.next_exit()
                        if ended.status > 0 or (ended.status and ended.name != VICTIM):
                            raise GradnetError(f"{ended}: {last_lines.get(ended.name, '')}")
                finally:
                    await loop.cancel(watcher)
        peers = coordinator.machine.run.roster.report()
        console.print("", stats_table(coordinator.stats()), "", peers_table(peers), "")
    _conclude(console, last_lines)


async def _watch(
    coordinator: Coordinator, workers: Workers, progress: ProgressDisplay, console: Console
) -> None:
    """Show how far the run is, and kill the victim half way."""
    killed = False
    while True:
        await asyncio.sleep(0.02)
        run = coordinator.machine.run
        if last := run.steps.ledger.last:
            epochs = run.steps.ledger.totals.weight / _TRAINING_ROWS
            text = f"step {last.step}, epoch {epochs:.0f}, loss {last.scalars['loss']:.4f}"
            progress.update(epochs / CONFIG.epochs, f"{text}, {len(last.peers)} workers")
            if not killed and epochs >= CONFIG.epochs / 2:
                killed = True
                console.print(f"Killing {VICTIM} at step {last.step}. The others carry on.")
                workers.running[VICTIM].kill()


def _conclude(console: Console, last_lines: dict[str, str]) -> None:
    scores = {name: m for name, line in last_lines.items() if (m := _LAST_LINE.fullmatch(line))}
    for name, score in sorted(scores.items()):
        console.print(f"{name}: model hash {score[2]}")
    if len({score[0] for score in scores.values()}) != 1:
        raise GradnetError("the workers ended with different models")
    accuracy = next(iter(scores.values()))[1]
    console.print(f"All {len(scores)} hold the same model. Held-out accuracy: {accuracy}")
