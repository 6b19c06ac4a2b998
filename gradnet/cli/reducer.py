"""`gradnet reducer`."""

import asyncio
import contextlib

from gradnet.cli.options import load
from gradnet.cli.parser import Parser
from gradnet.cli.process import STOP_SIGNALS, allow_many_files, on_signals
from gradnet.logs import log_as_command
from gradnet.peer.arguments import made_up_name
from gradnet.reducer.dedicated import serve_as_reducer
from gradnet.settings.models import ReducerConfig
from gradnet.transport import loop


def main(parser: Parser, arguments: list[str]) -> int:
    config = load(parser, ReducerConfig, arguments, url=True).config
    name = config.name or made_up_name()
    log_as_command(config, node=name)
    allow_many_files()
    loop.run(_serve(config, name))
    return 0


async def _serve(config: ReducerConfig, name: str) -> None:
    serving = serve_as_reducer(config, name, lambda url: print(f"listening on {url}", flush=True))
    task = asyncio.create_task(serving)
    on_signals(STOP_SIGNALS, lambda _: task.cancelling() or task.cancel())
    with contextlib.suppress(asyncio.CancelledError):
        await task
