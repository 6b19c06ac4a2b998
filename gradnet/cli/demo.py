"""`gradnet demo`."""

import asyncio
import logging
import re
from collections.abc import Callable

from rich.console import Console

from gradnet.cli.launch import builtin_command, environment_for
from gradnet.cli.models import LaunchConfig
from gradnet.cli.parser import Parser
from gradnet.cli.process import STOP_SIGNALS, on_signals
from gradnet.cli.progress import ProgressDisplay
from gradnet.cli.supervisor import Embedded
from gradnet.cli.tables import peers_table, stats_table
from gradnet.cli.workers import Workers
from gradnet.coordinator.daemon import Coordinator
from gradnet.errors import GradnetError
from gradnet.settings import ENV_PREFIX
from gradnet.transport import loop

EPOCHS = 24
CONFIG = LaunchConfig(workers=4, start_peers=4, epochs=EPOCHS, lr=0.003)
VICTIM = "worker-3"
_KILL_AT = 4
_HOLD_AT = 10
_LAST_LINE = re.compile(r"finished at .* held-out accuracy (\S+), .* model hash (\w+)")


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
        contact = Embedded(coordinator).contact
        console.print(f"A coordinator at {contact.url}, and {CONFIG.workers} worker processes.")
        environment = {
            variable: value
            for variable, value in environment_for(CONFIG, contact, builtin=True).items()
            if not variable.startswith(ENV_PREFIX) or variable == f"{ENV_PREFIX}COORDINATOR"
        }
        with Workers(lambda name, line, _: _note(last_lines, name, line)) as workers:
            for number in range(1, CONFIG.workers + 1):
                workers.start(f"worker-{number}", builtin_command(CONFIG), environment)
            with ProgressDisplay(console, seconds_between_lines=1) as progress:
                killed: set[str] = set()  # On Windows the status doesn't tell.
                watch = _watch(coordinator, workers, killed, progress, console)
                watcher = asyncio.create_task(watch)
                try:
                    while workers.running:
                        ended = await workers.next_exit()
                        if ended.name in killed:
                            killed.clear()
                            console.print(f"Starting {VICTIM} again, with nothing but its name.")
                            workers.start(VICTIM, builtin_command(CONFIG), environment)
                        elif ended.status:
                            raise GradnetError(f"{ended}: {last_lines.get(ended.name, '')}")
                finally:
                    await loop.cancel(watcher)
        peers = coordinator.machine.run.roster.report()
        console.print("", stats_table(coordinator.stats()), "", peers_table(peers), "")
    _conclude(console, last_lines)


async def _watch(
    coordinator: Coordinator,
    workers: Workers,
    killed: set[str],
    progress: ProgressDisplay,
    console: Console,
) -> None:
    """Show how far the run is, kill the victim early on, and see it back."""

    async def until(condition: Callable[[], object]) -> None:
        while not condition():
            await asyncio.sleep(0.01)
            if last := coordinator.machine.run.steps.ledger.last:
                text = f"step {last.step}, epoch {epoch()} of {EPOCHS}"
                text += f", loss {last.scalars.get('loss', 0):.4f}, {len(last.peers)} workers"
                progress.update(epoch() / EPOCHS, text)

    def epoch() -> int:
        return coordinator.machine.run.steps.history.position.epoch

    await until(lambda: epoch() >= _KILL_AT)
    run = coordinator.machine.run
    console.print(f"Killing {VICTIM} at step {run.steps.history.latest}. The others carry on.")
    killed.add(VICTIM)
    workers.running[VICTIM].kill()
    await until(lambda: coordinator.stats().lost_peers)
    await until(lambda: VICTIM in run.roster.members or epoch() >= _HOLD_AT)
    if VICTIM not in run.roster.members:
        console.print("The others pause for it, or they would finish before Python has started.")
        run.steps.started = False  # Steps wait for start_peers again.
    await until(lambda: VICTIM in run.roster.active())
    console.print(
        f"{VICTIM} has the group's state, and is back at step {coordinator.stats().step}."
    )
    await until(lambda: epoch() >= EPOCHS)


def _note(last_lines: dict[str, str], name: str, line: str) -> None:
    if not _LAST_LINE.fullmatch(last_lines.get(name, "")):  # The log may trail the score.
        last_lines[name] = line


def _conclude(console: Console, last_lines: dict[str, str]) -> None:
    scores = {name: m for name, line in last_lines.items() if (m := _LAST_LINE.fullmatch(line))}
    for name, score in sorted(scores.items()):
        console.print(f"{name}: model hash {score[2]}")
    if len(scores) < CONFIG.workers or len({score[0] for score in scores.values()}) != 1:
        raise GradnetError("the workers ended with different models")
    accuracy = next(iter(scores.values()))[1]
    console.print(f"All {len(scores)} hold the same model. Held-out accuracy: {accuracy}")
